"""A discrete-event simulator and cost model for distributed training."""
