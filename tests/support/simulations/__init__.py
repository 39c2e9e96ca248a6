"""Runs the pure policies with no model, and checks them by brute force."""
