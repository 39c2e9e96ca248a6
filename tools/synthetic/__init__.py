"""Writes tiny models and documents, and records what other libraries compute from them."""
