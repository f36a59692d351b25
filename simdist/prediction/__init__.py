"""Simulates a job: its step, breakdown, memory, interval and whole run, and the one verdict."""
