"""The report: one page for the person who signs the order."""
