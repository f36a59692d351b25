"""Plotly figures, which are slow to load."""
