"""GPUs, links and machines, and the graph that joins them."""
