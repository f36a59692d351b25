"""From one step to the whole run: days, GPU-hours and money."""

import math
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

from simdist.analysis.goodput import Interruptions
from simdist.analysis.money import BreakEven, Ownership, ownership, rent_per_hour
from simdist.cost.memory import OPTIMIZER_STATES
from simdist.job.resolve import Resolved
from simdist.scenario.errors import LayoutError, Problem
from simdist.scenario.schema import Run
from simdist.scenario.units import DAY_S, HOUR_S, YEAR_S
from simdist.scenario.words import format_span

POOR_GOODPUT = 0.8
HOPELESS_GOODPUT = 1e-6
SAVED_VALUE_BYTES = 4  # weights and optimizer states are saved in 32 bits


class Figure(NamedTuple):
    """A prediction, and its values at the two ends of the step's 80% interval."""

    expected: float
    low: float
    high: float

    def times(self, factor: float) -> "Figure":
        return Figure(*(value * factor for value in self))


def columns(name: str, figure: Figure | None) -> dict[str, float | None]:
    return dict(zip((name, f"{name}_low", f"{name}_high"), figure or (None,) * 3, strict=True))


@dataclass(frozen=True)
class WholeRun:
    """Times include checkpoints, failures and restarts."""

    steps: int
    global_batch: int
    days: Figure
    gpu_hours: Figure  # of the workers
    goodput: float  # the share of the time spent on steps that are kept
    lost: dict[str, float]  # the other shares, by cause
    failures: float  # expected
    checkpoint_s: float
    checkpoint_interval_s: float  # of training between two checkpoints
    best_interval_s: float
    best_goodput: float
    currency: str | None
    rent_per_hour: float | None
    ownership: Ownership | None

    @property
    def hours(self) -> Figure:
        return self.days.times(DAY_S / HOUR_S)

    @property
    def rented(self) -> Figure | None:
        return self.hours.times(self.rent_per_hour) if self.rent_per_hour else None

    @property
    def owned(self) -> Figure | None:
        """This run's part of the purchase, and its electricity."""
        return self.hours.times(self.ownership.per_hour) if self.ownership else None

    @property
    def break_even(self) -> BreakEven | None:
        return (
            self.ownership.break_even(self.rent_per_hour) if self.ownership and self.rent_per_hour else None
        )

    @property
    def warnings(self) -> list[str]:
        warnings = []
        if self.goodput < POOR_GOODPUT:
            warnings.append(
                f"Checkpoints and failures take over {1 - POOR_GOODPUT:.0%} of the time, "
                "so the answer hangs on the settings in `run`."
            )
        owned = self.ownership
        if owned and self.hours.expected > owned.lifetime_hours * owned.utilisation:
            warnings.append("The run outlasts the use that price.lifetime and price.utilisation allow for.")
        return warnings

    def to_row(self) -> dict[str, Any]:
        point = self.break_even
        return {
            "steps": self.steps,
            "global_batch": self.global_batch,
            **columns("days", self.days),
            **columns("gpu_hours", self.gpu_hours),
            "goodput": self.goodput,
            "failures": self.failures,
            "checkpoint_s": self.checkpoint_s,
            "checkpoint_interval_s": self.checkpoint_interval_s,
            "best_interval_s": self.best_interval_s,
            "best_goodput": self.best_goodput,
            "currency": self.currency,
            **columns("rented", self.rented),
            **columns("owned", self.owned),
            "purchase": self.ownership and self.ownership.purchase,
            "break_even_hours": point and point.hours,
            "break_even_share": point and point.share_of_lifetime,
        }

    def to_dict(self) -> dict[str, Any]:
        rates = {"rent_per_hour": self.rent_per_hour, "ownership": self.ownership and asdict(self.ownership)}
        return self.to_row() | {"lost": self.lost} | rates


def whole_run(resolved: Resolved, step_s: Figure) -> WholeRun | None:
    """None without a `run` block. Raises `LayoutError` at a size that fails too often to get anywhere."""
    run, price, cluster = resolved.scenario.run, resolved.scenario.price, resolved.job.cluster
    if run == Run():
        return None
    steps = math.ceil(round(_samples(resolved) / resolved.samples_per_step, 6)) or 1
    stops, work_s = _interruptions(resolved), steps * step_s.expected

    def interval_s(wanted_s: float, one_step_s: float) -> float:
        """A checkpoint comes between two steps."""
        return max(round(min(wanted_s / one_step_s, steps)), 1) * one_step_s

    ideal_s = stops.best_interval_s()
    chosen_s = run.checkpoint_interval or ideal_s
    total_s = Figure(*(stops.total_s(steps * one_s, interval_s(chosen_s, one_s)) for one_s in step_s))
    used_s, best_s = (interval_s(wanted_s, step_s.expected) for wanted_s in (chosen_s, ideal_s))
    if stops.total_s(work_s, best_s) > total_s.expected:  # in a run of only a few intervals
        best_s = used_s
    if stops.failures_per_s and work_s / total_s.expected < HOPELESS_GOODPUT:
        raise LayoutError(Problem("run", _why_hopeless(stops, used_s)))
    return WholeRun(
        steps=steps,
        global_batch=resolved.job.layout.global_batch,
        days=total_s.times(1 / DAY_S),
        gpu_hours=total_s.times(resolved.job.layout.gpus / HOUR_S),
        goodput=work_s / total_s.expected,
        lost={cause: lost_s / total_s.expected for cause, lost_s in stops.lost_s(work_s, used_s).items()},
        failures=stops.failures_per_s * total_s.expected,
        checkpoint_s=stops.checkpoint_s,
        checkpoint_interval_s=used_s,
        best_interval_s=best_s,
        best_goodput=work_s / stops.total_s(work_s, best_s),
        currency=price.currency,
        rent_per_hour=rent_per_hour(price, cluster.nodes, cluster.node.gpus, cluster.server_nodes),
        ownership=ownership(price, cluster.nodes, cluster.server_nodes),
    )


def _samples(resolved: Resolved) -> float:
    run = resolved.scenario.run
    if run.tokens:
        return run.tokens / (resolved.scenario.training.seq_len or 1)
    return run.samples or (run.epochs or 0.0) * (run.dataset_samples or 0.0)


def _interruptions(resolved: Resolved) -> Interruptions:
    """A dedicated server's node fails as often as a worker's."""
    run, cluster = resolved.scenario.run, resolved.job.cluster
    gpus = (cluster.nodes + cluster.server_nodes) * cluster.node.gpus
    checkpoint_s = run.checkpoint_time
    if checkpoint_s is None:
        assert run.storage_rate
        checkpoint_s = _checkpoint_bytes(resolved) / run.storage_rate
    failures_per_s = gpus * (run.failures_per_gpu_year or 0.0) / YEAR_S
    return Interruptions(checkpoint_s, run.restart_time or 0.0, failures_per_s)


def _checkpoint_bytes(resolved: Resolved) -> float:
    """One copy of the weights that are trained, and of their optimizer's state."""
    tensors = [tensor for chunk in resolved.job.chunks for layer in chunk for tensor in layer.tensors]
    trained = sum(t.size for t in tensors if t.trained) / (sum(t.size for t in tensors) or 1)
    states = OPTIMIZER_STATES[resolved.scenario.training.optimizer or "sgd"]
    return resolved.parameters * trained * SAVED_VALUE_BYTES * (1 + states)


def _why_hopeless(stops: Interruptions, interval_s: float) -> str:
    needed_s = stops.restart_s + interval_s + stops.checkpoint_s
    return (
        f"it would never end: the job fails every {format_span(1 / stops.failures_per_s)}, "
        f"and needs {format_span(needed_s)} from a failure to the next checkpoint"
    )
