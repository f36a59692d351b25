"""Training data, as the length of each sample in tokens."""
