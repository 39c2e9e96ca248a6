"""Runs small models in a child process, beside the large one: those that embed or rerank, and resident ones.

`sidecar.py`, `supervisor.py` and `process.py` are the daemon's side. `child.py`, `pooling.py` and `resident.py` are the
child's, and `messages.py` is what passes between them.
"""
