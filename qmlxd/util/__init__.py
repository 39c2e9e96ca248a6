"""Helpers for JSON and its schemas, threads, stored text and the operating system."""
