"""The one reading of the runs that a user has timed, which every command shares."""

from simdist.analysis.baselines.fit import BaselineFit, fit_baselines, fit_runs
from simdist.analysis.baselines.runs import TimedRun

__all__ = ["BaselineFit", "TimedRun", "fit_baselines", "fit_runs"]
