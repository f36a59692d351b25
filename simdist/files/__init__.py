"""Reading text and tables, writing whole files, and the versions of stored formats."""
