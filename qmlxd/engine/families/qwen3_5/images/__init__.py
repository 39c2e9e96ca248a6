"""Qwen3.5's vision tower: its layers, its files, and the encoder that runs it."""
