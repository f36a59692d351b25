"""Which cluster to buy or rent: candidates, their options, the picks among them, and the advice."""
