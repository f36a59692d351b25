"""The reader of profiler traces."""
