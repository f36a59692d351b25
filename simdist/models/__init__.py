"""Any model as a list of layers."""
