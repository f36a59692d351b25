"""The one way to spread work over cores and machines."""
