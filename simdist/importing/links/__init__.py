"""Readers of link tests and topologies."""
