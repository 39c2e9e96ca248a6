"""Runs small models in a child process, beside the large one: those that embed or rerank, and resident ones.

`sidecar.py` and `process.py` are the daemon's side, `child.py` and the two runners are the child's, and `messages.py`
is what passes between them.
"""
