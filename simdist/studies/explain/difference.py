"""Why one job is slower or faster than another, or than it used to be, in parts that add up."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple

from simdist.prediction.baselines.runs import NOTABLE_SHORTFALL, RUN_TO_RUN, TimedRun
from simdist.prediction.baselines.unexplained import Shortfall
from simdist.prediction.predict import Prediction
from simdist.scenario.loading import to_mapping
from simdist.scenario.schema import Scenario
from simdist.scenario.settings import Settings
from simdist.studies.explain.case import Case
from simdist.studies.explain.fixes import Fix
from simdist.studies.explain.parts import ON_A_SERVER, Part


@dataclass(frozen=True)
class Difference:
    """All times are for the samples of one step of `after`.

    `before_s`, `resizing_s` and the parts sum to that step.
    """

    before: Prediction
    after: Prediction
    changed: dict[str, tuple[Any, Any]]  # the dotted keys that resolve differently
    before_s: float
    resizing_s: float  # what the other number of GPUs would change if each worked as before
    parts: tuple[Part, ...]  # what each adds, largest in size first

    def to_dict(self) -> dict[str, Any]:
        """As JSON values."""
        return {
            "changed": {key: list(values) for key, values in self.changed.items()},
            "before_s": self.before_s,
            "resizing_s": self.resizing_s,
            "parts": [asdict(part) for part in self.parts],
            "before": self.before.to_dict(),
        }


def difference(
    before: Prediction, before_parts: Sequence[Part], after: Prediction, after_parts: Sequence[Part]
) -> Difference:
    """Splits the gap between two jobs by the resources of their steps."""
    before_s = float(after.step_s * _rate(after, before) / _rate(before, after))
    ideal_s = before_s * before.gpus / after.gpus
    added: dict[tuple[str, str], float] = defaultdict(float)
    names: dict[str, str] = {}  # a link is the same link whether or not every node has a server
    for parts, scale in ((after_parts, 1.0), (before_parts, -ideal_s / before.step_s)):
        for part in parts:
            name = names.setdefault(part.resource.removesuffix(ON_A_SERVER), part.resource)
            added[part.cause, name] += scale * part.seconds
    changes = sorted(
        (Part(*key, seconds) for key, seconds in added.items()), key=lambda part: -abs(part.seconds)
    )
    return Difference(
        before,
        after,
        _changed_keys(before.scenario, after.scenario),
        before_s,
        ideal_s - before_s,
        tuple(changes),
    )


def _rate(own: Prediction, other: Prediction) -> float:
    """In tokens if both have them, since their samples may differ in length."""
    return own.tokens_per_s if own.tokens_per_s and other.tokens_per_s else own.samples_per_s


def changes_between(first: Scenario, second: Scenario) -> dict[str, Any]:
    """The dotted keys that make the second job of the first."""
    return {key: new for key, (_, new) in _changed_keys(first, second).items()}


def _changed_keys(*scenarios: Scenario) -> dict[str, tuple[Any, Any]]:
    old, new = (Settings(to_mapping(scenario)).values for scenario in scenarios)
    keys = (key for key in old | new if key not in ("name", "baselines", "compare"))
    return {key: (old.get(key), new.get(key)) for key in keys if old.get(key) != new.get(key)}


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
