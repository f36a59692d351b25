"""A discrete-event simulator and cost model for distributed training."""

from typing import TYPE_CHECKING

from simdist.analysis.collectives import collective_time
from simdist.analysis.predict import Prediction, predict
from simdist.analysis.scaling import scaling_curve
from simdist.analysis.sweeping import sweep
from simdist.engine.errors import SimulationError
from simdist.scenario.errors import ScenarioError

if TYPE_CHECKING:
    from simdist.analysis.explaining.explanation import explain
    from simdist.analysis.importing import import_files
    from simdist.analysis.planning.plan import plan
    from simdist.analysis.search.searching import search
    from simdist.analysis.validation import validate

__version__ = "0.1.0"
__all__ = [
    "Prediction",
    "ScenarioError",
    "SimulationError",
    "__version__",
    "collective_time",
    "explain",
    "import_files",
    "plan",
    "predict",
    "scaling_curve",
    "search",
    "sweep",
    "validate",
]


def __getattr__(name: str) -> object:
    if name == "validate":  # it needs pandas, which is slow to load
        from simdist.analysis.validation import validate

        return validate
    if name == "import_files":  # nothing else needs the readers
        from simdist.analysis.importing import import_files

        return import_files
    if name == "explain":
        from simdist.analysis.explaining.explanation import explain

        return explain
    if name == "search":
        from simdist.analysis.search.searching import search

        return search
    if name == "plan":  # a prediction does not need the search
        from simdist.analysis.planning.plan import plan

        return plan
    raise AttributeError(f"module 'simdist' has no attribute {name!r}")
