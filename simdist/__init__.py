"""A discrete-event simulator and cost model for distributed training."""

from importlib import import_module
from typing import TYPE_CHECKING

from simdist.analysis.collectives import collective_time
from simdist.analysis.given import override
from simdist.analysis.predict import Prediction, predict
from simdist.analysis.scaling import scaling_curve
from simdist.engine.errors import SimulationError
from simdist.scenario.errors import ScenarioError

if TYPE_CHECKING:
    from simdist.analysis.explaining.explanation import explain
    from simdist.analysis.importing.imported import import_files
    from simdist.analysis.planning.plan import plan
    from simdist.analysis.search.searching import search
    from simdist.analysis.sweeping.sweep import sweep
    from simdist.analysis.validating.validation import validate
    from simdist.views.figures.plot import plot
    from simdist.views.report.document import report
    from simdist.views.sliders import explore
    from simdist_calibration.machine import calibrate

__version__ = "0.1.0"
__all__ = [
    "Prediction",
    "ScenarioError",
    "SimulationError",
    "__version__",
    "calibrate",
    "collective_time",
    "explain",
    "explore",
    "import_files",
    "override",
    "plan",
    "plot",
    "predict",
    "report",
    "scaling_curve",
    "search",
    "sweep",
    "validate",
]

# Loaded on first use, so that a prediction waits for none of them, nor for pandas, plotly or rich.
_LAZY = {
    "calibrate": "simdist_calibration.machine",
    "explain": "simdist.analysis.explaining.explanation",
    "explore": "simdist.views.sliders",
    "import_files": "simdist.analysis.importing.imported",
    "plan": "simdist.analysis.planning.plan",
    "plot": "simdist.views.figures.plot",
    "report": "simdist.views.report.document",
    "search": "simdist.analysis.search.searching",
    "sweep": "simdist.analysis.sweeping.sweep",
    "validate": "simdist.analysis.validating.validation",
}


def __getattr__(name: str) -> object:
    if name not in _LAZY:
        raise AttributeError(f"module 'simdist' has no attribute {name!r}")
    return getattr(import_module(_LAZY[name]), name)


def __dir__() -> list[str]:
    return __all__
