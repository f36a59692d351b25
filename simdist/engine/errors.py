"""Why a simulation gives no result."""


class SimulationError(RuntimeError):
    """A deadlock or a cost that is not a finite number. The message names the op."""


class TooIrregularError(Exception):
    """A workload has too little symmetry to be simulated in the time that was allowed for it."""
