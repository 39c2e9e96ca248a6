"""What `qmlxctl models`, `pull`, `use` and `rm` do. Import the others only once `Setup.find` has run."""
