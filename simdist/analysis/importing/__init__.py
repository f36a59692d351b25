"""Other tools' files as one scenario."""
