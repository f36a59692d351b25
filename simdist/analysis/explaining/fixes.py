"""Prices each remedy by simulating it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, get_args

from simdist.analysis.baselines import Estimate
from simdist.analysis.explaining.case import Case, Changes
from simdist.analysis.explaining.memory_remedies import memory_remedies_for
from simdist.analysis.explaining.remedies import Price, Remedy, remedies_for
from simdist.analysis.predict import Prediction
from simdist.scenario.errors import ScenarioError

WORTHWHILE_GAIN = 0.02
_AILING = 0.8  # of the usual speed
_REPAIRS = {
    "compute": "Bring the GPUs up to their usual speed",
    "interconnect": "Bring the links between a node's GPUs up to their usual rate",
    "network": "Bring the network up to its usual rate",
}


@dataclass(frozen=True)
class Fix:
    action: str
    price: Price
    changes: dict[str, Any]  # for `--set`; empty for a repair of what the baselines showed
    gain: float  # in throughput: 0.25 is a quarter more
    prediction: Prediction

    @property
    def helps(self) -> bool:
        return self.gain >= WORTHWHILE_GAIN

    def to_dict(self) -> dict[str, Any]:
        measures = ("gpus", "step_s", "samples_per_s", "memory_bytes", "warnings")
        own = {"action": self.action, "price": self.price, "changes": self.changes, "gain": self.gain}
        return own | {key: value for key, value in self.prediction.to_dict().items() if key in measures}


def fixes_for(case: Case) -> list[Fix]:
    """Best first. All of them fit in memory; for a job that does not, they are the ways to make it."""
    if case.prediction.fits:
        fixes = [*filter(None, (_priced(case, remedy) for remedy in remedies_for(case))), *_repairs(case)]
    else:
        fixes = [*filter(None, (_priced(case, remedy) for remedy in memory_remedies_for(case)))]
    return sorted(fixes, key=lambda fix: (-round(fix.gain, 2), get_args(Price).index(fix.price)))


def settings_in_turn(case: Case, fixes: list[Fix]) -> list[Fix]:
    """The best free fix, and then each other one that still helps. Each entry includes those before it.

    Empty unless there are two or more.
    """
    free = [fix for fix in fixes if fix.price == "setting"]
    if not case.prediction.fits or not free:
        return []
    taken = free[:1]
    for fix in free[1:] * 2:  # one that was hidden at its first turn may not be at its second
        so_far = case.changed(taken[-1].changes)
        again = next((remedy for remedy in remedies_for(so_far) if remedy.action == fix.action), None)
        if again is None or any(one.action == fix.action for one in taken):
            continue
        both = _priced(case, replace(again, changes=_merged(taken[-1].changes, again.changes)))
        if both and 1 + both.gain >= (1 + taken[-1].gain) * (1 + WORTHWHILE_GAIN):
            taken.append(both)
    return taken if len(taken) > 1 else []


def _merged(first: Changes, then: Changes) -> Changes:
    """Unsetting a block undoes what was set in it before."""
    return {key: value for key, value in first.items() if key.partition(".")[0] not in then} | dict(then)


def _priced(case: Case, remedy: Remedy) -> Fix | None:
    changes = case.needed(remedy.changes)
    variant = case.if_possible(changes)
    if variant is None or not variant.fits:
        return None
    try:
        return Fix(remedy.action, remedy.price, changes, _gain(case, variant), variant.prediction)
    except ScenarioError:  # too large to simulate
        return None


def _repairs(case: Case) -> Iterator[Fix]:
    for name, estimate in case.fit.estimates_for(case.resolved).items():
        if name in _REPAIRS and estimate.speed < _AILING:
            estimates = {
                slot: Estimate() if slot[0] == name else own for slot, own in case.fit.estimates.items()
            }
            repaired = Case(case.scenario, replace(case.fit, estimates=estimates))
            yield Fix(_REPAIRS[name], "hardware", {}, _gain(case, repaired), repaired.prediction)


def _gain(case: Case, variant: Case) -> float:
    """In tokens where there are any, since a remedy may shorten the samples."""
    before, after = (one.prediction.tokens_per_s or one.prediction.samples_per_s for one in (case, variant))
    return after / before - 1
