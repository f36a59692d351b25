"""Answers to the user's questions, as data."""
