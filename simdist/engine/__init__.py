"""Runs ops on SimPy: streams, flows and folding. It knows nothing about training."""
