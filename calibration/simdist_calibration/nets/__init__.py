"""Models as real PyTorch modules, with what it takes to train them."""
