"""Solves backwards: the least bandwidth, or batch, that reaches an efficiency."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from simdist.errors import ScenarioError
from simdist.formatting import format_rate
from simdist.prediction.bisection import TOLERANCE, crossing, least_whole
from simdist.prediction.bottleneck import CAUSE_NAMES
from simdist.studies.explain.case import Case, Changes, batches

NEARLY_UNLIMITED = 0.95  # a network stops mattering once it gives this share of an unlimited one's throughput
_SLOWEST_BYTES_PER_S, _FASTEST_BYTES_PER_S = 1e5, 1e13
_MOST_GROWTH = 64  # of a batch or a loader
_STILL_EXPOSED = 0.1  # of the step
_PROMISING = 0.2  # a doubling of a batch that closes less of the gap than this ends the search


@dataclass(frozen=True)
class Need:
    """The least of one thing that suffices. `changes` is None if no amount of it does."""

    subject: str
    answer: str
    changes: dict[str, Any] | None = None


def needs_for(case: Case, efficiency: float) -> list[Need]:
    """Each with everything else as it is."""
    cluster = case.job.cluster
    target_s = case.resolved.samples_per_step / (efficiency * case.job.layout.gpus * case.ideal_samples_per_s)
    if cluster.has_network:
        links = [*_network(case, target_s)]
    elif cluster.node.gpus > 1:
        inside = _LinkNeed(
            case, "GPU-to-GPU rate", lambda rate: {"cluster.interconnect.bandwidth": rate}, bits=False
        )
        links = [inside.need(target_s)]
    else:
        links = []
    return [*links, *_loader(case, target_s), *_batches(case, efficiency)]


def _network(case: Case, target_s: float) -> Iterator[Need]:
    nics = case.job.cluster.node.nics
    subject = "network bandwidth" if nics == 1 else f"bandwidth of each of a node's {nics} NICs"
    link = _LinkNeed(case, subject, lambda rate: case.on_network(bandwidth=rate), bits=True)
    yield link.need(target_s)
    best = link.unlimited.prediction
    if best.breakdown_s["gradient_sync"] + best.breakdown_s["model_traffic"] > _STILL_EXPOSED * best.step_s:
        held = "TCP's own limits" if case.filled.cluster.network.kind == "ethernet" else "other limits"
        subject, reason = "faster cards stop helping at", f"past it, {held} hold the traffic back"
    else:
        subject, reason = (
            "the network stops mattering at",
            f"unlimited bandwidth would add {1 - NEARLY_UNLIMITED:.0%}",
        )
    enough = link.need(link.unlimited.prediction.step_s / NEARLY_UNLIMITED)
    yield Need(subject, f"{enough.answer}; {reason}", enough.changes)


def _loader(case: Case, target_s: float) -> Iterator[Need]:
    if now := case.job.feed and case.job.feed.samples_per_s:
        slowness = crossing(
            lambda slowness: case.changed({"input.samples_per_s": 1 / slowness}).prediction.step_s,
            target_s,
            1 / (now * _MOST_GROWTH),
            _MOST_GROWTH / now,
        )
        if slowness is None:
            yield Need("loader's rate", "none suffices")
        else:
            rate = math.ceil((1 + 1.5 * TOLERANCE) / slowness)
            yield Need("loader's rate", f"{rate:,} samples/s", {"input.samples_per_s": rate})


class _LinkNeed:
    def __init__(self, case: Case, subject: str, at_rate: Callable[[str], Changes], *, bits: bool) -> None:
        self.case, self.subject, self.at_rate, self.bits = case, subject, at_rate, bits
        self._is_measured = bits and bool(case.filled.cluster.network.achieved or case.fit.runs)
        self.unlimited = self._at(_FASTEST_BYTES_PER_S)

    def need(self, target_s: float) -> Need:
        best = self.unlimited.prediction
        if best.step_s > target_s:
            limit = f"an unlimited one gives {math.floor(100 * self._efficiency(self.unlimited))}%"
            return Need(
                self.subject,
                f"none suffices: {limit}, and loses most to {CAUSE_NAMES.get(best.bottleneck, 'compute')}",
            )
        bounds = 1 / _FASTEST_BYTES_PER_S, 1 / _SLOWEST_BYTES_PER_S
        slowness = crossing(lambda slowness: self._at(1 / slowness).prediction.step_s, target_s, *bounds)
        # On the safe side of the solver's tolerance, and of rounding.
        rate = format_rate((1 + 1.5 * TOLERANCE) / (slowness or bounds[1]), self.bits)
        changes = self.case.needed(self.at_rate(rate.replace(",", "")))
        return Need(self.subject, rate + ", if it delivers its usual share" * self._is_measured, changes)

    def _at(self, bytes_per_s: float) -> Case:
        return self.case.changed(self.at_rate(f"{bytes_per_s:.0f} B/s"))

    def _efficiency(self, variant: Case) -> float:
        return self.case.efficiency * variant.prediction.samples_per_s / self.case.prediction.samples_per_s


def _batches(case: Case, efficiency: float) -> Iterator[Need]:
    size, passes = case.job.layout.micro_batch, case.job.layout.micro_batches
    yield _batch(case, efficiency, "micro-batch", size, lambda other: batches(other, passes))
    yield _batch(case, efficiency, "accumulation", passes, lambda other: batches(size, other))


def _batch(case: Case, target: float, subject: str, now: int, keys: Callable[[int], Changes]) -> Need:
    def efficiency(count: int) -> float:
        try:
            return case.changed(keys(count)).efficiency
        except ScenarioError:  # the layout or the simulation cannot take it
            return 0.0

    lacking, enough = 0, now
    while (reached := efficiency(enough)) < target:
        # Past 50%, each doubling gains less than the one before.
        gain = reached - efficiency(lacking) if lacking else math.inf
        if (
            enough >= _MOST_GROWTH * now
            or (gain < _PROMISING * (target - reached) and reached > 0.5)
            or not reached
        ):
            best = max(filter(None, (lacking, enough)), key=efficiency)
            return Need(subject, f"none found: {best:,} gives {efficiency(best):.0%}")
        lacking, enough = enough, 2 * enough
    least = least_whole(lambda count: efficiency(count) >= target, lacking, enough)
    variant = case.changed(keys(least))
    answer = f"{least:,}, for a global batch of {variant.job.layout.global_batch:,}"
    return Need(
        subject, answer + ", but that runs out of memory" * variant.is_too_large, case.needed(keys(least))
    )
