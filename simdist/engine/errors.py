"""A simulation that cannot give a result."""


class SimulationError(RuntimeError):
    """A deadlock or a cost that is not a finite number. The message names the op."""
