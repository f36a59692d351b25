"""Traces families of transformers that simdist has no table for."""
