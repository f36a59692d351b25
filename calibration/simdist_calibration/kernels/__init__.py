"""Times the kernels that training uses, and fits the kernel model to them."""
