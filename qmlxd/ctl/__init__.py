"""qmlxctl and launchd. Starts without importing MLX or transformers."""
