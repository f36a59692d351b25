"""What the report says, as data."""
