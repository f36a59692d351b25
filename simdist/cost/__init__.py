"""What things cost: kernels, collectives and memory."""
