"""What the user says: the schema, loading, includes and overrides."""
