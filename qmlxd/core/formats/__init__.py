"""What describes a model family's prompts and replies. `reply/formats/` fills it in for each family."""
