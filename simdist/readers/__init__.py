"""Other tools' files, one reader a file."""
