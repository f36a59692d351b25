"""Measuring real hardware, and fitting simdist's constants to measurements."""
