"""Trainers' configuration files: the job that one describes, and the edits that make it describe another."""
