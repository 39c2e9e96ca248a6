"""Checkpoints on disk: the tree, eviction, records and the writer."""
