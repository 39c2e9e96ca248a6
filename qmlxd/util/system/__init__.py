"""Asks the operating system about memory, disks and the page cache."""
