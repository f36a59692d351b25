"""The first screen: the decision, its figures, and how sure they are."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from simdist.analysis.limit import useful_share
from simdist.analysis.planning.options import Option
from simdist.analysis.predict import Prediction
from simdist.analysis.reporting.report import Report
from simdist.analysis.whole_run import Figure, WholeRun
from simdist.scenario.schema import Datasheet
from simdist.scenario.words import count_gpus, format_count, format_days, format_duration
from simdist.views.prediction import memory
from simdist.views.report.pieces import amount, between, money, rate
from simdist.views.report.reasons import job_reasons, plan_reasons
from simdist.views.report.trust import certainty


class Tile(NamedTuple):
    name: str
    figure: str
    beneath: str


class Front(NamedTuple):
    subject: str
    headline: str
    reasons: Sequence[str]
    proviso: str = ""
    tiles: Sequence[Tile] = ()
    certainty: str = ""


def front_of(report: Report) -> Front:
    study, plan = report.study, report.plan
    if not study:
        return Front("", report.headline, plan.summary if plan else ())
    own = study.explanation.prediction
    why = plan_reasons(plan, study) if plan else job_reasons(study)
    tiles = _tiles(own, report.option)
    return Front(_subject(own), report.headline, why, _proviso(report, own), tiles, certainty(study))


def _subject(own: Prediction) -> str:
    cluster = own.scenario.cluster
    gpu = cluster.gpu.name if isinstance(cluster.gpu, Datasheet) else cluster.gpu
    machines = "one machine" if cluster.nodes == 1 else f"{cluster.nodes:,} machines"
    kind = ", ".join(filter(None, (gpu, cluster.preset)))
    return (
        f"A model of {format_count(own.parameters)} parameters on {count_gpus(own.gpus)} in {machines}"
        + f" ({kind})" * bool(kind)
    )


def _proviso(report: Report, own: Prediction) -> str:
    if report.plan and report.option and not report.plan.recommended:
        return f"The rest of this report describes the option that comes nearest: {report.option.label}."
    if own.fits is None:
        return "These figures hold only if the job fits in memory, which is not known."
    return "" if own.fits else "These figures are what the job would do if it did fit."


def _tiles(own: Prediction, option: Option | None) -> list[Tile]:
    """Those of a whole run take the places of the step's."""
    step = Figure(own.step_s, own.step_s_low, own.step_s_high)
    unit, per_sample = (
        ("Tokens", own.tokens_per_s / own.samples_per_s) if own.tokens_per_s else ("Samples", 1)
    )
    speed = rate(own).times(per_sample)
    of_run = list(_of_run(own.run, option)) if own.run else []
    of_step = [
        Tile(f"{unit} a second", amount(speed.expected), between(speed, amount)),
        Tile("One training step", format_duration(own.step_s), between(step, format_duration)),
        Tile("Useful work", f"{useful_share(own.breakdown_s):.0%}", "of the GPUs' time"),
    ]
    holds = {True: "fits in {}", False: "does not fit in {}", None: "of {}, before activations"}[own.fits]
    fullness = Tile(
        "Memory on a GPU", memory(own.memory_needed_bytes), holds.format(memory(own.memory_capacity_bytes))
    )
    return [*of_run, *of_step[: max(len(of_step) - len(of_run), 0)], fullness]


def _of_run(run: WholeRun, option: Option | None) -> Iterator[Tile]:
    yield Tile("The whole run takes", format_days(run.days.expected), between(run.days, format_days))
    costs = {option.tenure: option.cost} if option else {"rented": run.rented, "owned": run.owned}
    for tenure, cost in costs.items():
        if cost:
            yield Tile(f"It costs, {tenure}", money(cost.expected, run.currency), between(cost, amount))
    if costs.get("owned") and run.ownership and run.ownership.purchase:
        yield Tile("To pay up front", money(run.ownership.purchase, run.currency), "the purchase")
    if not any(costs.values()):
        yield Tile("GPU-hours", amount(run.gpu_hours.expected), between(run.gpu_hours, amount))
