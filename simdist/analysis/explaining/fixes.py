"""Prices each remedy by simulating it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, get_args

from simdist.analysis.baselines import Estimate
from simdist.analysis.explaining.case import Case, Changes
from simdist.analysis.explaining.memory_remedies import memory_remedies_for
from simdist.analysis.explaining.remedies import remedies_for
from simdist.analysis.explaining.remedy import Kind, Remedy
from simdist.analysis.predict import Prediction
from simdist.scenario.errors import ScenarioError

WORTHWHILE_GAIN = 0.02
_AILING = 0.8  # of the usual speed
_REPAIRS_LEAD = 0.05
_SOCKETS = "On an RDMA network, first see whether NCCL_DEBUG=INFO shows NET/Socket: a fallback to TCP."
_REPAIRS = {
    "compute": "Bring the GPUs up to their usual speed",
    "interconnect": "Bring the links between a node's GPUs up to their usual rate",
    "network": "Bring the network up to its usual rate",
}


@dataclass(frozen=True)
class Fix:
    action: str
    kind: Kind
    changes: dict[str, Any] | None  # for `--set`; None if it mends what only the baselines show
    gain: float  # in throughput: 0.25 is a quarter more
    prediction: Prediction
    hint: str = ""  # where to look first

    @property
    def helps(self) -> bool:
        return self.gain >= WORTHWHILE_GAIN

    def to_dict(self) -> dict[str, Any]:
        after = self.prediction
        return {
            "action": self.action,
            "kind": self.kind,
            "changes": self.changes,
            "gain": self.gain,
            "hint": self.hint,
            "gpus": after.gpus,
            "step_s": after.step_s,
            "samples_per_s": after.samples_per_s,
            "memory_bytes": after.memory_bytes,
            "warnings": list(after.warnings),
        }


def fixes_for(case: Case, only: list[Remedy] | None = None) -> list[Fix]:
    """Best first. For a job that does not fit in memory, they are the ways to make it, cheapest first."""
    usual = remedies_for if case.prediction.fits else memory_remedies_for
    fixes = filter(None, (_priced(case, remedy) for remedy in (usual(case) if only is None else only)))
    if not case.prediction.fits:
        return sorted(fixes, key=lambda fix: (fix.prediction.gpus, fix.kind != "setting", -fix.gain))
    return sorted([*_repairs(case), *fixes], key=_merit)


def _merit(fix: Fix) -> tuple[float, int]:
    """New hardware is credited with the repair too, so it has to be clearly better to come first."""
    lead = (1 + fix.gain) * _REPAIRS_LEAD * (fix.kind == "repair")
    return -round(fix.gain + lead, 2), get_args(Kind).index(fix.kind)


def settings_in_turn(case: Case, fixes: list[Fix]) -> list[Fix]:
    """The best free fix, and then each other one that still helps."""
    first = next((fix for fix in fixes if fix.kind == "setting"), None)
    return _on_top_of(first, case, fixes) if first and first.helps else []


def settings_after_hardware(case: Case, fixes: list[Fix]) -> list[Fix]:
    """The best hardware, and then each free fix that was no help before it."""
    first = next((fix for fix in fixes if fix.kind in ("repair", "hardware") and fix.changes), None)
    return _on_top_of(first, case, [fix for fix in fixes if not fix.helps]) if first and first.helps else []


def _on_top_of(first: Fix, case: Case, fixes: list[Fix]) -> list[Fix]:
    """Each entry includes those before it. Empty if nothing adds to the first."""
    if not case.prediction.fits:
        return []
    taken = [first]
    # One that was hidden at its first turn may not be at its second.
    for action in [
        fix.action for fix in fixes if fix.kind == "setting" and fix.prediction.gpus == case.prediction.gpus
    ] * 2:
        changes = taken[-1].changes or {}
        again = next((one for one in remedies_for(case.changed(changes)) if one.action == action), None)
        if again is None or any(one.action == action for one in taken):
            continue
        both = _priced(case, Remedy(action, _merged(changes, again.changes), first.kind))
        if both and 1 + both.gain >= (1 + taken[-1].gain) * (1 + WORTHWHILE_GAIN):
            taken.append(both)
    return taken if len(taken) > 1 else []


def _merged(first: Changes, then: Changes) -> Changes:
    """Unsetting a block undoes what was set in it before."""
    return {key: value for key, value in first.items() if key.partition(".")[0] not in then} | dict(then)


def _priced(case: Case, remedy: Remedy) -> Fix | None:
    changes = case.needed(remedy.changes)
    if not changes:  # it aims at an assumed fault, which no key of the scenario can reach
        return None
    variant = case.if_possible(changes)
    if variant is None or not variant.fits:
        return None
    try:
        return Fix(remedy.action, remedy.kind, changes, _gain(case, variant), variant.prediction)
    except ScenarioError:  # too large to simulate
        return None


def _repairs(case: Case) -> Iterator[Fix]:
    def repair(action: str, mended: Case, changes: Changes, part: str = "") -> Fix:
        has_rdma = network.kind != "ethernet" and case.filled.sync.transport == "nccl"
        hint = _SOCKETS if part == "network" and has_rdma else ""
        return Fix(action, "repair", dict(changes) or None, _gain(case, mended), mended.prediction, hint)

    network, cluster = case.filled.cluster.network, case.job.cluster
    if case.fault:
        yield repair("Find and mend the fault", replace(case, fault=None), {})
    for name, estimate in case.fit.estimates_for(case.resolved).items():
        if name in _REPAIRS and estimate.speed < _AILING:
            estimates = {
                slot: Estimate() if slot[0] == name else own for slot, own in case.fit.estimates.items()
            }
            yield repair(_REPAIRS[name], replace(case, fit=replace(case.fit, estimates=estimates)), {}, name)
    rated = (network.nics or 1) * (network.bandwidth or 0.0)
    if cluster.has_network and (network.achieved or rated) < _AILING * rated:
        changes = case.needed(case.on_network())
        yield repair("Bring the network up to its rating", case.changed(changes), changes, "network")


def _gain(case: Case, variant: Case) -> float:
    return float(variant.rate / case.rate - 1)
