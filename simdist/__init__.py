"""A discrete-event simulator and cost model for distributed training."""

from importlib import import_module
from typing import TYPE_CHECKING

from simdist.errors import ScenarioError, SimulationError
from simdist.files.versions import RELEASE
from simdist.job.frameworks import framework_names
from simdist.job.pipeline_schedules import SCHEDULES
from simdist.models.trace_cache import TracerHook
from simdist.prediction.arguments import override
from simdist.prediction.collectives import collective_time
from simdist.prediction.display import Displayed
from simdist.prediction.predict import Prediction, predict
from simdist.scenario.includes import ForeignFiles
from simdist.scenario.keys import set_choices
from simdist.studies.scaling import scaling_curve

if TYPE_CHECKING:
    from simdist.importing.import_files import import_files
    from simdist.studies.explain.explanation import explain
    from simdist.studies.plan.plan import plan
    from simdist.studies.search.search import search
    from simdist.studies.sweep import sweep
    from simdist.studies.validate.validation import validate
    from simdist.views.figures.plot import plot
    from simdist.views.report.document import report
    from simdist.views.sliders import explore
    from simdist_calibration.machine import calibrate

__version__ = RELEASE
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
    "explain": "simdist.studies.explain.explanation",
    "explore": "simdist.views.sliders",
    "import_files": "simdist.importing.import_files",
    "plan": "simdist.studies.plan.plan",
    "plot": "simdist.views.figures.plot",
    "report": "simdist.views.report.document",
    "search": "simdist.studies.search.search",
    "sweep": "simdist.studies.sweep",
    "validate": "simdist.studies.validate.validation",
}

# What earlier packages need of later ones, which they may not import.
Displayed.views = lambda: import_module("simdist.views.results")
ForeignFiles.read = lambda *file: import_module("simdist.importing.trainers.config").settings_of(*file)
TracerHook.tracer = lambda: import_module("simdist_calibration.families.tracing")
TracerHook.package = lambda: import_module("simdist_calibration")
set_choices("software.framework", framework_names())
set_choices("parallel.schedule", SCHEDULES)


def __getattr__(name: str) -> object:
    if name not in _LAZY:
        raise AttributeError(f"module 'simdist' has no attribute {name!r}")
    return getattr(import_module(_LAZY[name]), name)


def __dir__() -> list[str]:
    return __all__
