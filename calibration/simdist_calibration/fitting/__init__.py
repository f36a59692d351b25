"""Fits the tables of `simdist.cost` to published measurements, one stage at a time."""
