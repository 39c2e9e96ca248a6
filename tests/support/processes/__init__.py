"""Starts the tests' processes, and stands in for the programs around them."""
