"""Gathers all that a report says, of one job or of a plan."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, get_args

from simdist.errors import LayoutError, Problem, ScenarioError
from simdist.formatting import count_gpus, format_number
from simdist.job.job import workers_per_stage
from simdist.prediction.arguments import checked_sizes
from simdist.prediction.baselines.fit import BaselineFit, fit_baselines
from simdist.prediction.bottleneck import useful_share
from simdist.prediction.interval import unvalidated
from simdist.prediction.predict import Prediction
from simdist.scenario.loading import override
from simdist.scenario.schema import Scenario
from simdist.studies.explain.case import Case, Kind, Remedy
from simdist.studies.explain.explanation import Explanation, case_of, explain_case, sized
from simdist.studies.explain.fixes import Fix
from simdist.studies.explain.memory_remedies import memory_remedies_for
from simdist.studies.explain.remedies import remedies_for
from simdist.studies.plan.options import Option
from simdist.studies.plan.plan import Plan, plan
from simdist.studies.plan.summary import money, up_front
from simdist.studies.report.assumptions import (
    Assumption,
    Authorship,
    of_job,
    of_option,
    settings_of,
    speeds_of,
)
from simdist.studies.scaling import Curve, Skipped, curve_of, with_curve_warnings
from simdist.studies.search.ranked_layout import LITTLE_SPARE
from simdist.workers import Pool, Progress, Scheduler, pool

HALVINGS = 5
SMALL_JOB_GPUS = 128  # up to here, the curve doubles the job twice; past it, once
MOST_SERVED_WORKERS = 32  # the time to simulate servers grows faster than the square of their workers

FEW_WORKERS = 16  # up to here, everything is tried
MOST_WORKERS_IN_ALL = 192  # past it, over all the trials

WORTH_A_CHANGE = 0.1  # a smaller gain does not make the headline
WORTH_A_WORD = 0.05  # as a gain, or as a share of the step
_UNKNOWN_MEMORY = "a parameter count does not say whether the job fits in GPU memory"


@dataclass(frozen=True)
class Study:
    """The job that a report describes."""

    explanation: Explanation
    curve: Curve  # it includes the job's own size
    speeds: tuple[Assumption, ...]  # how fast the hardware is taken to be
    settings: tuple[Assumption, ...]
    untried: tuple[str, ...]  # what the job has that no published run has
    left_out: tuple[str, ...]  # remedies that would take too long to simulate


@dataclass(frozen=True)
class Report:
    scenario: Scenario  # as written
    headline: str
    study: Study | None  # None only where a plan has no option at all
    plan: Plan | None = None
    option: Option | None = None  # the one that is studied


def gather(
    scenario: Scenario,
    gpus: int | Iterable[int] | None = None,
    workers: int | None = None,
    scheduler: Scheduler = None,
    progress: Progress | None = None,
) -> Report:
    """`gpus` are the sizes of a plan or of the curve. One size alone is the job's."""
    sizes = [] if gpus is None else checked_sizes(gpus)
    if scenario.plan.model_fields_set:
        scenario = override(scenario, {"plan.gpus": sizes}) if sizes else scenario
        return _of_plan(scenario, plan(scenario, workers=workers, scheduler=scheduler, progress=progress))
    written = case_of(scenario)
    case = _described(written, sizes)
    with pool(workers, scheduler) as running:
        curve = curve_through(
            written, case, sizes if len(sizes) > 1 else sizes_around(case), running, progress
        )
    study = _study(case, curve, of_job(scenario, case.scenario))
    return Report(scenario, job_headline(study.explanation, curve, tried_all=not study.left_out), study)


def _described(written: Case, sizes: list[int]) -> Case:
    """The job as written if that is among the sizes, or else at the largest that works."""
    if not sizes:
        return sized(written, None)
    refusals: list[Problem] = []
    for gpus in [None, *reversed(sizes)]:
        try:
            case = sized(written, gpus)
        except LayoutError as error:
            refusals += error.problems if gpus else ()
            continue
        if case.job.layout.gpus in sizes:
            return case
    raise ScenarioError(*dict.fromkeys(refusals))


def _of_plan(scenario: Scenario, found: Plan) -> Report:
    if not found.options:
        return Report(scenario, plan_headline(found), None, found)
    option = found.recommended or _nearest(found)
    case = Case(option.scenario, fit_baselines(scenario))
    curve = _same_hardware(found, option)
    if len(curve.points) == 1:
        with pool(1) as running:
            curve = curve_through(case, case, sizes_around(case), running)
    study = _study(case, curve, of_option(scenario, option))
    return Report(scenario, plan_headline(found), study, found, option)


def _nearest(found: Plan) -> Option:
    """The option that breaks its worse limit by the least."""

    def excess(option: Option) -> float:
        limits = (option.days, found.deadline_days), (option.outlay, found.budget)
        return max(figure.expected / limit for figure, limit in limits if limit)

    return min(found.options, key=excess)


def _same_hardware(found: Plan, option: Option) -> Curve:
    """The plan's own options, each in its own layout, so that the curve agrees with them."""
    alike = [
        other.prediction
        for other in found.options
        if other.machine == option.machine
        and (None in (option.network, other.network) or other.network == option.network)
    ]
    fastest = {one.gpus: one for one in sorted(alike, key=lambda one: one.samples_per_s)}
    return curve_of(list((fastest | {option.gpus: option.prediction}).values()))


def _study(case: Case, curve: Curve, authorship: Authorship) -> Study:
    allowed = allowance_for(case)
    found = explain_case(case, only=allowed.remedies)
    settings = settings_of(case, authorship)
    speeds = speeds_of(case, settings)
    return Study(
        found, curve, tuple(speeds), tuple(settings), tuple(unvalidated(case.resolved)), allowed.left_out
    )


def sizes_around(case: Case) -> list[int]:
    """Above one node they are whole nodes."""
    job = case.job
    gpus, node = job.layout.gpus, job.cluster.node.gpus
    factors = [2, 4] if gpus <= SMALL_JOB_GPUS else [2]
    if job.gradients.servers:
        factors = [factor for factor in factors if factor * workers_per_stage(job) <= MOST_SERVED_WORKERS]
    sizes = [
        *(max(gpus >> times, 1) for times in range(HALVINGS + 1)),
        *(gpus * factor for factor in factors),
    ]
    return sorted({size - size % node if size > node else size for size in sizes})


def curve_through(
    written: Case, own: Case, sizes: Sequence[int], running: Pool, progress: Progress | None = None
) -> Curve:
    """`own` is `written` at one of the sizes."""
    others = [gpus for gpus in sizes if gpus != own.prediction.gpus]
    outcomes = [own.prediction, *running.map(partial(_at, written.scenario, written.fit), others, progress)]
    worked = [one for one in outcomes if isinstance(one, Prediction)]
    skipped = [one for one in outcomes if isinstance(one, Skipped)]
    return curve_of(with_curve_warnings(written.scenario, worked), skipped)


def _at(scenario: Scenario, fit: BaselineFit, gpus: int) -> Prediction | Skipped:
    """A size that is too large to simulate is skipped too, since the job's own size works."""
    try:
        return sized(Case(scenario, fit), gpus).prediction
    except ScenarioError as error:
        return Skipped(gpus, error.problems)


class Allowance(NamedTuple):
    remedies: list[Remedy] | None = None  # None for all, and for their combinations too
    left_out: tuple[str, ...] = ()


def allowance_for(case: Case) -> Allowance:
    """Settings come first, since they are free to take."""
    if _asynchronous_workers(case) <= FEW_WORKERS:
        return Allowance()
    remedies = memory_remedies_for(case) if case.is_too_large else remedies_for(case)
    tried, left_out, spare = [], [], MOST_WORKERS_IN_ALL
    for remedy in sorted(remedies, key=lambda one: get_args(Kind).index(one.kind)):
        variant = case.if_possible(remedy.changes)
        if variant is None or variant.is_too_large:
            continue
        if (workers := _asynchronous_workers(variant)) <= spare:
            tried.append(remedy)
            spare -= workers
        else:
            left_out.append(remedy.action)
    return Allowance(tried, tuple(left_out))


def _asynchronous_workers(case: Case) -> int:
    return workers_per_stage(case.job) if case.job.gradients.is_asynchronous else 0


def job_headline(found: Explanation, curve: Curve, *, tried_all: bool) -> str:
    own = found.prediction
    if own.is_too_large:
        verb = "probably does" if is_narrow(own) else "does"
        return f"Do not order this as it stands: the job {verb} not fit in GPU memory."
    if found.has_fault:
        return "Find the fault before you buy more: a timed run was slower than its hardware should be."
    worthwhile = [fix for fix in (*found.fixes, *found.in_turn) if fix.gain >= WORTH_A_CHANGE]
    if repair := _best([fix for fix in worthwhile if fix.kind == "repair"]):
        return f"{repair.action} before you buy more: the job would run {as_fast(repair.gain)}."
    free = _best([fix for fix in worthwhile if fix.kind == "setting"])
    if fewer := _fewer_and_no_slower(own, curve):
        gain = fewer.samples_per_s / own.samples_per_s - 1
        if not free or 1 + free.gain < (1 + gain) * (1 + WORTH_A_CHANGE):
            pace = as_fast(gain)
            return f"Do not pay for {own.gpus:,} GPUs as things stand: {fewer.gpus:,} would run {pace}."
    if free:
        return f"Change the settings first: at no cost, the job would run {as_fast(free.gain)}."
    if own.fits is None:
        return f"Try it before you order: {_UNKNOWN_MEMORY}."
    if is_narrow(own):
        return "Try it before you order: the job only just fits in GPU memory."
    if found.healthy:
        return f"Go ahead: the job fits on {count_gpus(own.gpus)}, and nothing unusual holds it back."
    wasted = 1 - useful_share(own.breakdown_s)
    lead = f"The job fits, but its GPUs do no useful work for {wasted:.0%} of the time"
    if bought := _best([fix for fix in worthwhile if fix.kind == "hardware"]):
        return f"{lead}. Get a price for other hardware, on which it would run {as_fast(bought.gain)}."
    if not tried_all:
        return f"{lead}. Look further before you order: only some remedies were tried."
    return f"{lead}. Budget for that: no change that was tried wins much back."


def plan_headline(found: Plan) -> str:
    if not found.options:
        return "Do not order yet: none of these machines can run the job."
    if not (best := found.recommended):
        limits = ["the deadline"] * bool(found.deadline_days) + ["the budget"] * bool(found.budget)
        return f"Do not order yet: no option meets {'both ' * (len(limits) > 1)}{' and '.join(limits)}."
    risks = ["miss the deadline"] * (not found.in_time(best.days.high))
    risks += ["break the budget"] * (not found.affordable(best.outlay.high))
    catch = f", but a slow run would {' and '.join(risks)}" if risks else ""
    doubts = ["It only just fits in GPU memory, so try it first."] * is_narrow(best.prediction)
    doubts += [f"Try it first: {_UNKNOWN_MEMORY}."] * (best.prediction.fits is None)
    doubts += _if_kept_busy(found, best)
    doubts += ["Its lead is too small to be sure of."] * bool(found.too_close)
    return " ".join([f"Choose {best.label}{up_front(best)}{catch}.", *doubts])


def _if_kept_busy(found: Plan, best: Option) -> list[str]:
    """A purchase is cheap for each run only if many others share its price."""
    rental = found.cheapest_rental
    if not (best.purchase and rental and rental.outlay.expected < best.outlay.expected):
        return []
    rent = money(rental.cost.expected, rental)
    return [f"That pays only if you keep it busy: renting does this one run for {rent}."]


def is_narrow(own: Prediction) -> bool:
    """Whether a small error in the memory needed would change whether the job fits."""
    return (
        own.fits is not None and abs(own.memory_needed_bytes / own.memory_capacity_bytes - 1) < LITTLE_SPARE
    )


def _fewer_and_no_slower(own: Prediction, curve: Curve) -> Prediction | None:
    """The smallest that is about as fast as any smaller size gets."""
    smaller = (point.prediction for point in curve.points if point.gpus < own.gpus)
    rivals = [one for one in smaller if not one.is_too_large and one.samples_per_s >= own.samples_per_s]
    fastest = max((one.samples_per_s for one in rivals), default=0.0)
    return next((one for one in rivals if one.samples_per_s * (1 + WORTH_A_WORD) >= fastest), None)


def _best(fixes: list[Fix]) -> Fix | None:
    return max(fixes, key=lambda fix: fix.gain, default=None)


def as_fast(gain: float) -> str:
    """`2.5 times as fast`, `12% faster` or `4% slower`."""
    if abs(gain) < 0.005:
        return "as fast"
    if gain >= 1:
        return f"{format_number(1 + gain)} times as fast"
    if gain <= -0.5:
        return f"{format_number(1 / (1 + gain))} times slower"
    return f"{gain:.0%} faster" if gain > 0 else f"{-gain:.0%} slower"
