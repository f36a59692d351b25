"""A discrete-event simulator and cost model for distributed training."""

from simdist.analysis.collectives import collective_time
from simdist.analysis.predict import Prediction, predict
from simdist.analysis.scaling import scaling_curve
from simdist.engine.errors import SimulationError
from simdist.scenario.errors import ScenarioError

__version__ = "0.1.0"
__all__ = [
    "Prediction",
    "ScenarioError",
    "SimulationError",
    "__version__",
    "collective_time",
    "predict",
    "scaling_curve",
]
