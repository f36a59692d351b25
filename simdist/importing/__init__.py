"""Other tools' logs and configurations, into a scenario."""
