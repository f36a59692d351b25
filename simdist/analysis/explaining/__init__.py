"""Why a job is as slow as it is, and what would change that."""
