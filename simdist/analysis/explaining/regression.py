"""A job that was timed twice on one cluster, and got slower. Only the difference needs explaining."""

from dataclasses import replace
from typing import NamedTuple

from simdist.analysis.baselines import TimedRun
from simdist.analysis.baselines.runs import NOTABLE_SHORTFALL, RUN_TO_RUN, setup_of
from simdist.analysis.baselines.shortfalls import Shortfall
from simdist.analysis.explaining.case import Case
from simdist.analysis.explaining.fixes import Fix


class Regression(NamedTuple):
    as_before: Case  # the later job, as the earlier one's runs predict it
    shortfall: Shortfall

    def among(self, fixes: list[Fix], case: Case) -> list[Fix]:
        """`fixes`, with going back as the one repair."""
        action, gain = (
            "Find what changed between the two runs, and undo it",
            self.as_before.rate / case.rate - 1,
        )
        undo = Fix(action, "repair", None, gain, self.as_before.prediction)
        return sorted([undo, *(fix for fix in fixes if fix.kind != "repair")], key=lambda fix: fix.merit)


def regression_of(after: Case, before: Case) -> Regression | None:
    """None unless both were timed at one size, and `after` is slower than the runs of `before` predict."""
    later, earlier = _slowest_run_of(after), _slowest_run_of(before)
    if not (later and earlier and later.gpus == earlier.gpus and earlier.does_the_work_of(after.resolved)):
        return None
    as_before = Case(after.scenario, before.fit)
    expected_s = as_before.prediction.step_s
    if after.prediction.step_s <= expected_s * (
        NOTABLE_SHORTFALL if later.differences(earlier.setup) else RUN_TO_RUN
    ):
        return None
    own = after.fit.shortfall_of(later) or Shortfall(later, expected_s, {})
    return Regression(as_before, replace(own, expected_s=expected_s, sound=before.fit.speeds))


def _slowest_run_of(case: Case) -> TimedRun | None:
    setup = setup_of(case.resolved)
    own = (run for run in case.fit.runs if not run.differences(setup))
    return max(own, key=lambda run: run.step_s, default=None)
