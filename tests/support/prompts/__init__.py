"""Builds what goes into a prompt: conversations, documents and images."""
