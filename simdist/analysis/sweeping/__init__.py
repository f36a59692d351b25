"""Every combination of some values, resumably."""
