"""Strategies, as pure functions from a job to each rank's ops."""
