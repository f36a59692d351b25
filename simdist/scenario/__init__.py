"""What the user says: schema, units, loading and errors."""
