"""Lower bounds on a layout's step, for pruning. No figure that is reported comes from them."""
