"""A conversation to tokens and checkpoint positions."""
