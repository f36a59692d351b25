"""Scores against measured runs."""
