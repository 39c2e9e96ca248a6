"""Decoding speed: drafts, several streams at once, and the attention window."""
