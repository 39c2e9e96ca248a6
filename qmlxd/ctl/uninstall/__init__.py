"""`qmlxctl service uninstall`: what qmlxd leaves on the disk, and how to remove it."""
