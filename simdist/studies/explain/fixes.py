"""Prices each remedy by simulating it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, get_args

from simdist.errors import ScenarioError
from simdist.prediction.baselines.factors import slots_of
from simdist.prediction.baselines.fit import AILING
from simdist.prediction.predict import Prediction
from simdist.studies.explain.case import Case, Changes, Kind, Remedy
from simdist.studies.explain.memory_remedies import memory_remedies_for
from simdist.studies.explain.remedies import remedies_for

WORTHWHILE_GAIN = 0.02
_REPAIRS_LEAD = 0.05
_SOCKETS = "On an RDMA network, first see whether NCCL_DEBUG=INFO shows NET/Socket: a fallback to TCP."
_LEAST_CREDIT = 0.01  # of a step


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

    @property
    def merit(self) -> tuple[float, int]:
        """Less is better. New hardware is credited with a repair too, so it must gain clearly more."""
        lead = (1 + self.gain) * _REPAIRS_LEAD * (self.kind == "repair")
        return -round(self.gain + lead, 2), get_args(Kind).index(self.kind)

    def to_dict(self) -> dict[str, Any]:
        """As JSON values."""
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
    usual = memory_remedies_for if case.is_too_large else remedies_for
    fixes = filter(None, (_priced(case, remedy) for remedy in (usual(case) if only is None else only)))
    if case.is_too_large:
        return sorted(fixes, key=lambda fix: (fix.prediction.gpus, fix.kind != "setting", -fix.gain))
    return sorted([*_repairs(case), *fixes], key=lambda fix: fix.merit)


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
    if case.is_too_large:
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
    variant = case.if_possible(changes) if changes else None
    if variant is None or not _is_safe(variant, case) or case.leaves_its_trainer(variant):
        return None
    try:
        return Fix(remedy.action, remedy.kind, changes, _gain(case, variant), variant.prediction)
    except ScenarioError:  # too large to simulate
        return None


def _is_safe(variant: Case, case: Case) -> bool:
    """Whether it fits in memory, and is not credited with removing time that nothing explains."""
    if variant.is_too_large:
        return False
    if case.filled.model.parameters and variant.job.layout.micro_batch > case.job.layout.micro_batch:
        return False  # it needs more for activations, whose size is not known
    own, other = (case.fit.carried_to(one.resolved).left_behind for one in (case, variant))
    return other < own + _LEAST_CREDIT or case.is_too_large


def _repairs(case: Case) -> Iterator[Fix]:
    """Of what was measured to be slow: by runs that differ, or as the network's achieved rate."""
    network = case.filled.cluster.network
    hint = _SOCKETS if network.kind != "ethernet" and case.filled.sync.transport == "nccl" else ""
    for slot in slots_of(case.resolved):
        estimate, action = case.fit.estimates.get(slot), slot.factor.repair
        if action and estimate and (slot.factor.is_rare or estimate.is_ailing):
            mended = replace(case, fit=case.fit.without(slot))
            if (gain := _gain(case, mended)) >= 0:
                yield Fix(action, "repair", None, gain, mended.prediction, hint * (slot.name == "network"))
    rated = (network.nics or 1) * (network.bandwidth or 0.0)
    is_short = case.job.cluster.has_network and (network.achieved or rated) < AILING * rated
    if is_short and (
        fix := _priced(case, Remedy("Bring the network up to its rating", case.on_network(), "repair"))
    ):
        yield replace(fix, hint=hint)


def _gain(case: Case, variant: Case) -> float:
    return float(variant.rate / case.rate - 1)
