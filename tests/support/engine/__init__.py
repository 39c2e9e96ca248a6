"""Drives and measures an engine with no daemon around it."""
