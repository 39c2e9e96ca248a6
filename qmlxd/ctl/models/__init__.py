"""What `qmlxctl models`, `pull`, `use` and `rm` do. Only `setup.py` may be imported before `Setup.find` has run."""
