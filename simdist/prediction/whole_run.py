"""From one step to the whole run: days, GPU-hours and money, with checkpoints and failures."""

import math
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

from simdist.cost.optimizers import OPTIMIZERS
from simdist.errors import LayoutError, Problem
from simdist.formatting import format_count, format_number, format_span
from simdist.job.resolve import Resolved
from simdist.scenario.schema import Price, Run
from simdist.units import DAY_S, HOUR_S, YEAR_S

_MOST_EXPONENT = 100.0  # far past any run that ends, and short of overflow

POOR_GOODPUT = 0.8
HOPELESS_GOODPUT = 1e-6
SAVED_VALUE_BYTES = 4  # weights and optimizer states are saved in 32 bits


# Failures come at random at a steady rate, also during checkpoints and restarts. Each loses the work since
# the last finished checkpoint. The expected time is then exact (Daly, 2006), however frequent they are.


@dataclass(frozen=True)
class Interruptions:
    checkpoint_s: float
    restart_s: float
    failures_per_s: float  # of the whole job

    def total_s(self, work_s: float, interval_s: float) -> float:
        """The expected time for `work_s` of training, saved after each `interval_s` of it and at the end."""
        whole, rest_s = _stretches(work_s, interval_s)
        return whole * self._stretch_s(interval_s) + self._stretch_s(rest_s)

    def lost_s(self, work_s: float, interval_s: float) -> dict[str, float]:
        """That time less the work, by cause. `redone` includes checkpoints that a failure cut short."""
        total_s = self.total_s(work_s, interval_s)
        checkpoints_s = (_stretches(work_s, interval_s)[0] + 1) * self.checkpoint_s
        restarts_s = -total_s * math.expm1(-self.failures_per_s * self.restart_s)
        redone_s = max(total_s - work_s - checkpoints_s - restarts_s, 0.0) if self.failures_per_s else 0.0
        return {"checkpoints": checkpoints_s, "redone": redone_s, "restarts": restarts_s}

    def best_interval_s(self) -> float:
        """For a long run. Young's square root of 2 × checkpoint ÷ rate is its limit for rare failures."""
        from scipy.special import lambertw  # slow to load

        if not self.failures_per_s:
            return math.inf
        risk = self.failures_per_s * self.checkpoint_s
        # Lambert's W loses its digits at its branch point, where Young's formula has them all.
        share = math.sqrt(2 * risk) if risk < 1e-12 else 1 + float(lambertw(-math.exp(-1 - risk)).real)
        return share / self.failures_per_s

    def _stretch_s(self, work_s: float) -> float:
        """The expected time until `work_s` and its checkpoint pass with no failure."""
        rate, needed_s = self.failures_per_s, work_s + self.checkpoint_s
        if not rate:
            return needed_s
        restarting, working = (min(rate * seconds, _MOST_EXPONENT) for seconds in (self.restart_s, needed_s))
        return math.exp(restarting) * math.expm1(working) / rate


def _stretches(work_s: float, interval_s: float) -> tuple[int, float]:
    """The whole intervals before the last stretch, and the work in that."""
    whole = max(math.ceil(round(work_s / interval_s, 6)) - 1, 0)
    return whole, work_s - whole * interval_s


@dataclass(frozen=True)
class Ownership:
    """Of the whole cluster."""

    purchase: float
    lifetime_hours: float
    utilisation: float
    electricity_per_hour: float

    @property
    def per_hour(self) -> float:
        """Of use. The hours in use bear the whole purchase."""
        return self.purchase / (self.lifetime_hours * self.utilisation) + self.electricity_per_hour

    def break_even(self, rent_per_hour: float) -> "BreakEven | None":
        """Against the rent for what this cluster does in an hour. None if electricity alone costs more."""
        if rent_per_hour <= self.electricity_per_hour:
            return None
        hours = self.purchase / (rent_per_hour - self.electricity_per_hour)
        return BreakEven(hours, hours / self.lifetime_hours, self.utilisation)


@dataclass(frozen=True)
class BreakEven:
    hours: float  # of use
    share_of_lifetime: float  # and so the utilisation that it needs
    utilisation: float  # that the machine gets

    @property
    def is_reached(self) -> bool:
        return self.share_of_lifetime <= self.utilisation


def rent_per_hour(price: Price, nodes: int, gpus_per_node: int, server_nodes: int) -> float | None:
    """Of the whole cluster, its servers and network included. None if no rent is given."""
    if not price.is_rented:
        return None
    node_hour = price.node_hour or (price.gpu_hour or 0.0) * gpus_per_node
    network = _networked(nodes + server_nodes) * (price.network_node_hour or 0.0)
    return _billed(price, nodes, server_nodes) * node_hour + network


def ownership(price: Price, nodes: int, server_nodes: int) -> Ownership | None:
    """Takes a filled price."""
    if price.purchase is None:
        return None
    assert price.lifetime and price.utilisation
    billed = _billed(price, nodes, server_nodes)
    return Ownership(
        purchase=billed * price.purchase + _networked(nodes + server_nodes) * (price.network_purchase or 0.0),
        lifetime_hours=price.lifetime / HOUR_S,
        utilisation=price.utilisation,
        electricity_per_hour=billed * (price.power or 0.0) / 1000 * (price.kwh or 0.0),
    )


def _billed(price: Price, nodes: int, server_nodes: int) -> float:
    return nodes + server_nodes * (price.server_share or 0.0)


def _networked(nodes: int) -> int:
    return nodes if nodes > 1 else 0


def format_money(amount: float, currency: str | None = None) -> str:
    """`7.25 EUR`, `48,210 EUR`, `1.52M EUR`."""
    number = format_count(amount) if amount >= 1e6 else format_number(amount)
    return f"{number} {currency}" if currency else number


def describe_break_even(point: BreakEven | None) -> str:
    """What follows the name of the thing that is owned."""
    if point is None:
        return "never pays: its electricity alone costs more than the rent"
    if not point.hours:
        return "pays from the first hour"
    hours = f"{format_number(point.hours)} hours of use"
    if point.share_of_lifetime > 1:
        return f"never pays: it would take {hours}, {format_number(point.share_of_lifetime)} lifetimes"
    needed, given = (format_number(100 * share) for share in (point.share_of_lifetime, point.utilisation))
    if not point.is_reached:
        return f"never pays at your {given}% use: it needs {needed}% of the lifetime, or {hours}"
    return f"pays after {hours}, {needed}% of the lifetime"


class Figure(NamedTuple):
    """A prediction, and its values at the two ends of the step's 80% interval."""

    expected: float
    low: float
    high: float

    def times(self, factor: float) -> "Figure":
        """With its interval scaled too."""
        return Figure(*(value * factor for value in self))


def columns(name: str, figure: Figure | None) -> dict[str, float | None]:
    """A figure as three columns of a row, which are None without it."""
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
        """As flat columns, for CSV."""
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
        """As JSON values."""
        rates = {"rent_per_hour": self.rent_per_hour, "ownership": self.ownership and asdict(self.ownership)}
        return self.to_row() | {"lost": self.lost} | rates


def whole_run(resolved: Resolved, step_s: Figure) -> WholeRun | None:
    """None without a `run` block. Raises `LayoutError` at a size that fails too often to get anywhere."""
    run, price, cluster = resolved.scenario.run, resolved.scenario.price, resolved.job.cluster
    if run == Run():
        return None
    steps = run.steps or math.ceil(round(_samples(resolved) / resolved.samples_per_step, 6)) or 1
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
    """As a batch counts them, to which a packed row is one."""
    run, training, lengths = resolved.scenario.run, resolved.scenario.training, resolved.lengths
    if run.tokens:
        return run.tokens / (resolved.tokens_per_sample or 1)
    share = lengths.mean / training.seq_len if lengths and training.packing and training.seq_len else 1.0
    return share * (run.samples or (run.epochs or 0.0) * (run.dataset_samples or 0.0))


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
    states = OPTIMIZERS[resolved.job.numerics.optimizer].states
    return resolved.trained_parameters * SAVED_VALUE_BYTES * (1 + states)


def _why_hopeless(stops: Interruptions, interval_s: float) -> str:
    needed_s = stops.restart_s + interval_s + stops.checkpoint_s
    return (
        f"it would never end: the job fails every {format_span(1 / stops.failures_per_s)}, "
        f"and needs {format_span(needed_s)} from a failure to the next checkpoint"
    )
