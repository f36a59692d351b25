"""Training logs, one module a tool."""
