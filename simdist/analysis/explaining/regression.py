"""A job that was timed twice on one cluster, and got slower. Only the difference needs explaining."""

from dataclasses import replace
from typing import NamedTuple

from simdist.analysis.baselines import TimedRun
from simdist.analysis.baselines.runs import NOTABLE_SHORTFALL, RUN_TO_RUN
from simdist.analysis.baselines.shortfalls import Shortfall
from simdist.analysis.explaining.case import Case
from simdist.analysis.explaining.fixes import Fix


class Regression(NamedTuple):
    as_before: Case  # the later job, as the earlier one's runs predict it
    shortfall: Shortfall
    undone: Fix

    def among(self, fixes: list[Fix]) -> list[Fix]:
        """`fixes`, with going back as the one repair."""
        return sorted(
            [self.undone, *(fix for fix in fixes if fix.kind != "repair")], key=lambda fix: fix.merit
        )


def regression_of(after: Case, before: Case) -> Regression | None:
    """None unless both were timed at one size, and `after` is slower than the runs of `before` predict."""
    later, earlier = _slowest_run_of(after), _slowest_run_of(before)
    if not (later and earlier and later.gpus == earlier.gpus and earlier.does_the_work_of(after.resolved)):
        return None
    as_before = Case(after.scenario, before.fit)
    expected_s = as_before.prediction.step_s
    least = RUN_TO_RUN if later.is_of(before.resolved) else NOTABLE_SHORTFALL
    mended = min(as_before, before, key=lambda case: case.rate)  # no more is promised than was lost
    if after.prediction.step_s <= least * expected_s or mended.rate <= after.rate:
        return None
    own = after.fit.shortfall_of(later) or Shortfall(later, expected_s, {})
    action, gain = "Undo whatever slowed it after the first run", mended.rate / after.rate - 1
    undone = Fix(action, "repair", None, gain, mended.prediction)
    return Regression(as_before, replace(own, expected_s=expected_s, sound=before.fit.speeds), undone)


def _slowest_run_of(case: Case) -> TimedRun | None:
    own = (run for run in case.fit.runs if run.is_of(case.resolved))
    return max(own, key=lambda run: run.step_s, default=None)
