"""Solves backwards: the least bandwidth, or batch, that reaches an efficiency."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

from simdist.analysis.explaining.case import Case, Changes
from simdist.analysis.explaining.remedies import batches
from simdist.analysis.explaining.solving import TOLERANCE, crossing, least_whole
from simdist.analysis.verdict import CAUSE_NAMES
from simdist.scenario.errors import ScenarioError
from simdist.scenario.units import format_rate

NEARLY_UNLIMITED = 0.95  # a network stops mattering once it gives this share of an unlimited one's throughput
_SLOWEST_BYTES_PER_S, _FASTEST_BYTES_PER_S = 1e5, 1e13
_MOST_GROWTH = 256  # of a batch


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
    if cluster.nodes + cluster.server_nodes > 1:
        links = [*_network(case, target_s)]
    elif cluster.node.gpus > 1:
        inside = _Link(
            case, "GPU-to-GPU rate", lambda rate: {"cluster.interconnect.bandwidth": rate}, bits=False
        )
        links = [inside.need(target_s)]
    else:
        links = []
    return [*links, *_batches(case, efficiency)]


def _network(case: Case, target_s: float) -> Iterator[Need]:
    nics = case.job.cluster.node.nics
    subject = "network bandwidth" if nics == 1 else f"bandwidth of each of a node's {nics} NICs"
    link = _Link(case, subject, lambda rate: case.on_network(bandwidth=rate), bits=True)
    yield link.need(target_s)
    enough = link.need(link.unlimited.prediction.step_s / NEARLY_UNLIMITED)
    remark = f"{enough.answer}; an unlimited one would be at most {1 - NEARLY_UNLIMITED:.0%} faster"
    yield Need("the network stops mattering at", remark, enough.changes)


class _Link:
    def __init__(self, case: Case, subject: str, at_rate: Callable[[str], Changes], *, bits: bool) -> None:
        self.case, self.subject, self.at_rate, self.bits = case, subject, at_rate, bits
        self.unlimited = self._at(_FASTEST_BYTES_PER_S)

    def need(self, target_s: float) -> Need:
        best = self.unlimited.prediction
        if best.step_s > target_s:
            limit = f"an unlimited one gives {self._efficiency(self.unlimited):.0%}"
            return Need(
                self.subject, f"none suffices: {limit}, and loses most to {CAUSE_NAMES[best.bottleneck]}"
            )
        bounds = 1 / _FASTEST_BYTES_PER_S, 1 / _SLOWEST_BYTES_PER_S
        slowness = crossing(lambda slowness: self._at(1 / slowness).prediction.step_s, target_s, *bounds)
        # On the safe side of the solver's tolerance, and of rounding.
        rate = format_rate((1 + 1.5 * TOLERANCE) / (slowness or bounds[1]), self.bits)
        changes = self.case.needed(self.at_rate(rate.replace(",", "")))
        return Need(self.subject, rate, changes)

    def _at(self, bytes_per_s: float) -> Case:
        return self.case.changed(self.at_rate(f"{bytes_per_s:.0f} B/s"))

    def _efficiency(self, variant: Case) -> float:
        return self.case.efficiency * variant.prediction.samples_per_s / self.case.prediction.samples_per_s


def _batches(case: Case, efficiency: float) -> Iterator[Need]:
    size, passes = case.job.layout.micro_batch, case.job.layout.micro_batches
    yield _batch(case, efficiency, "micro-batch", size, lambda other: batches(other, passes))
    yield _batch(case, efficiency, "accumulation", passes, lambda other: batches(size, other))


def _batch(case: Case, efficiency: float, subject: str, now: int, keys: Callable[[int], Changes]) -> Need:
    @cache
    def suffices(count: int) -> bool:
        try:
            return case.changed(keys(count)).efficiency >= efficiency
        except ScenarioError:  # the layout or the simulation cannot take it
            return False

    least = least_whole(suffices, now, _MOST_GROWTH * now)
    if least is None:
        return Need(subject, f"none up to {_MOST_GROWTH * now:,} suffices")
    variant = case.changed(keys(least))
    answer = f"{least:,}, for a global batch of {variant.job.layout.global_batch:,}"
    return Need(
        subject, answer + ", but that does not fit in memory" * (not variant.fits), case.needed(keys(least))
    )
