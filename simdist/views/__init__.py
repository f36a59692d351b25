"""Answers drawn: terminal tables and plots."""
