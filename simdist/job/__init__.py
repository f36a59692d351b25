"""Resolves a scenario into a frozen job of physical quantities."""
