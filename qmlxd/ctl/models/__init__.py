"""What `qmlxctl models`, `pull`, `use` and `rm` do.

Call `Setup.find` before importing the other modules: they import the hub's library, which reads its variables once.
"""
