"""Writes replies, calls and schemas for the parsers and the grammars."""
