"""Holds the waiting jobs, and shares the worker among their sessions."""
