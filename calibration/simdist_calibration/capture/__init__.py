"""Records an unmodified training script on a GPU that does not exist."""
