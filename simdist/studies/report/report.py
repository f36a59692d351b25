"""Gathers all that a report says, of one job or of a plan."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, get_args

from simdist.errors import LayoutError, Problem, ScenarioError
from simdist.formatting import count_gpus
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
from simdist.studies.explain.memory_remedies import memory_remedies_for
from simdist.studies.explain.remedies import remedies_for
from simdist.studies.explain.summary import WORTH_A_WORD, as_fast, best_fix, best_steps
from simdist.studies.memory_needs import memory_named, narrow_needs, unmet_needs
from simdist.studies.plan.options import Option
from simdist.studies.plan.plan import Plan, plan
from simdist.studies.plan.summary import up_front
from simdist.studies.report.assumptions import (
    Assumption,
    Authorship,
    of_job,
    of_option,
    settings_of,
    speeds_of,
)
from simdist.studies.report.prices import ExamplePrices, job_prices, plan_prices
from simdist.studies.scaling import Curve, Skipped, curve_of, with_curve_warnings
from simdist.workers import Pool, Progress, Scheduler, pool

_HALVINGS = 5
_SMALL_JOB_GPUS = 128  # up to here, the curve doubles the job twice; past it, once
_MOST_SERVED_WORKERS = 32  # the time to simulate servers grows faster than the square of their workers

FEW_WORKERS = 16  # up to here, everything is tried
MOST_WORKERS_IN_ALL = 192  # past it, over all the trials

WORTH_A_CHANGE = 0.1  # a smaller gain does not make the headline
_UNKNOWN_MEMORY = "a parameter count does not say whether the job fits in GPU memory"


@dataclass(frozen=True)
class Study:
    """The job that a report describes."""

    explanation: Explanation
    curve: Curve  # it includes the job's own size
    speeds: tuple[Assumption, ...]  # how fast the hardware is taken to be
    settings: tuple[Assumption, ...]
    unvalidated: tuple[str, ...]  # what the job has that no published run has
    skipped_fixes: tuple[str, ...]  # those that would take too long to simulate


@dataclass(frozen=True)
class Report:
    scenario: Scenario  # as written
    headline: str
    study: Study | None  # None only where a plan has no option at all
    plan: Plan | None = None
    option: Option | None = None  # the one that is studied
    prices: dict[str, list[Assumption]] = field(default_factory=dict)  # by a plan's machines and networks


def gather(
    scenario: Scenario,
    gpus: int | Iterable[int] | None = None,
    workers: int | None = None,
    scheduler: Scheduler = None,
    progress: Progress | None = None,
) -> Report:
    """Simulates all that a report needs: of the scenario's plan if it has one, or else of its job.

    `gpus` are the sizes of the plan or of the curve. One size alone is the job's.
    """
    sizes = [] if gpus is None else checked_sizes(gpus)
    if scenario.plan.model_fields_set:
        scenario = override(scenario, {"plan.gpus": sizes}) if sizes else scenario
        return _of_plan(scenario, plan(scenario, workers=workers, scheduler=scheduler, progress=progress))
    written = case_of(scenario)
    case = _described(written, sizes)
    with pool(workers, scheduler) as running:
        curve = _curve_through(
            written, case, sizes if len(sizes) > 1 else _sizes_around(case), running, progress
        )
    of_example = ExamplePrices.behind(scenario).of_job(scenario.price)
    study = _study(case, curve, of_job(scenario, case.scenario)._replace(of_example=of_example))
    headline = _job_headline(study.explanation, curve, tried_all=not study.skipped_fixes)
    return Report(scenario, headline, study, prices={"": job_prices(case.prediction, of_example)})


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


def _of_plan(scenario: Scenario, planned: Plan) -> Report:
    if not planned.options:
        return Report(scenario, _plan_headline(planned), None, planned)
    option = planned.recommended or _nearest(planned)
    case = Case(option.scenario, fit_baselines(scenario))
    curve = _same_hardware(planned, option)
    if len(curve.points) == 1:
        with pool(1) as running:
            curve = _curve_through(case, case, _sizes_around(case), running)
    example = ExamplePrices.behind(scenario)
    authorship = of_option(scenario, option)._replace(of_example=example.of_option(scenario, option))
    prices = plan_prices(scenario, planned, option, example)
    return Report(scenario, _plan_headline(planned), _study(case, curve, authorship), planned, option, prices)


def _nearest(planned: Plan) -> Option:
    """The option that breaks its worse limit by the least."""

    def excess(option: Option) -> float:
        limits = (option.days, planned.deadline_days), (option.outlay, planned.budget)
        return max(figure.expected / limit for figure, limit in limits if limit)

    return min(planned.options, key=excess)


def _same_hardware(planned: Plan, option: Option) -> Curve:
    """The plan's own options, each in its own layout, so that the curve agrees with them."""
    alike = [
        other.prediction
        for other in planned.options
        if other.machine == option.machine
        and (None in (option.network, other.network) or other.network == option.network)
    ]
    fastest = {one.gpus: one for one in sorted(alike, key=lambda one: one.samples_per_s)}
    return curve_of(list((fastest | {option.gpus: option.prediction}).values()))


def _study(case: Case, curve: Curve, authorship: Authorship) -> Study:
    allowed = _allowance_for(case)
    explanation = explain_case(case, only=allowed.remedies)
    settings = settings_of(case, authorship)
    speeds = speeds_of(case, settings)
    return Study(
        explanation, curve, tuple(speeds), tuple(settings), tuple(unvalidated(case.resolved)), allowed.skipped
    )


def _sizes_around(case: Case) -> list[int]:
    """Above one node they are whole nodes."""
    job = case.job
    gpus, node = job.layout.gpus, job.cluster.node.gpus
    factors = [2, 4] if gpus <= _SMALL_JOB_GPUS else [2]
    if job.gradients.servers:
        factors = [factor for factor in factors if factor * workers_per_stage(job) <= _MOST_SERVED_WORKERS]
    sizes = [
        *(max(gpus >> times, 1) for times in range(_HALVINGS + 1)),
        *(gpus * factor for factor in factors),
    ]
    return sorted({size - size % node if size > node else size for size in sizes})


def _curve_through(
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


class _Allowance(NamedTuple):
    remedies: list[Remedy] | None = None  # None for all, and for their combinations too
    skipped: tuple[str, ...] = ()


def _allowance_for(case: Case) -> _Allowance:
    """Settings come first, since they are free to take."""
    if _asynchronous_workers(case) <= FEW_WORKERS:
        return _Allowance()
    remedies = memory_remedies_for(case) if case.is_too_large else remedies_for(case)
    tried, skipped, spare = [], [], MOST_WORKERS_IN_ALL
    for remedy in sorted(remedies, key=lambda one: get_args(Kind).index(one.kind)):
        variant = case.if_possible(remedy.changes)
        if variant is None or variant.is_too_large:
            continue
        if (workers := _asynchronous_workers(variant)) <= spare:
            tried.append(remedy)
            spare -= workers
        else:
            skipped.append(remedy.action)
    return _Allowance(tried, tuple(skipped))


def _asynchronous_workers(case: Case) -> int:
    return workers_per_stage(case.job) if case.job.gradients.is_asynchronous else 0


def _job_headline(explanation: Explanation, curve: Curve, *, tried_all: bool) -> str:
    prediction = explanation.prediction
    if prediction.is_too_large:
        verb = "probably does" if narrow_needs(prediction) else "does"
        where = memory_named(unmet_needs(prediction))
        return f"Do not order this as it stands: the job {verb} not fit in {where}."
    if explanation.has_fault:
        return "Find the fault before you buy more: a timed run was slower than its hardware should be."
    if repair := best_fix(explanation, "repair", WORTH_A_CHANGE):
        return f"{repair.action} before you buy more: the job would run {as_fast(repair.gain)}."
    free = best_steps(explanation, "setting", WORTH_A_CHANGE)
    if fewer := _fewer_and_no_slower(prediction, curve):
        gain = fewer.samples_per_s / prediction.samples_per_s - 1
        if not free or 1 + free[-1].gain < (1 + gain) * (1 + WORTH_A_CHANGE):
            pace = as_fast(gain)
            return (
                f"Do not pay for {prediction.gpus:,} GPUs as things stand: {fewer.gpus:,} would run {pace}."
            )
    if free:
        return f"Change the settings first: at no cost, the job would run {as_fast(free[-1].gain)}."
    if prediction.fits is None:
        return f"Try it before you order: {_UNKNOWN_MEMORY}."
    if narrow := narrow_needs(prediction):
        return f"Try it before you order: the job only just fits in {memory_named(narrow)}."
    if explanation.healthy:
        return f"Go ahead: the job fits on {count_gpus(prediction.gpus)}, and nothing unusual holds it back."
    wasted = 1 - useful_share(prediction.breakdown_s)
    lead = f"The job fits, but its GPUs do no useful work for {wasted:.0%} of the time"
    if bought := best_fix(explanation, "hardware", WORTH_A_CHANGE):
        return f"{lead}. Get a price for other hardware, on which it would run {as_fast(bought.gain)}."
    if not tried_all:
        return f"{lead}. Look further before you order: only some remedies were tried."
    return f"{lead}. Budget for that: no change that was tried wins much back."


def _plan_headline(planned: Plan) -> str:
    if not planned.options:
        return "Do not order yet: none of these machines can run the job."
    if not (best := planned.recommended):
        limits = ["the deadline"] * bool(planned.deadline_days) + ["the budget"] * bool(planned.budget)
        return f"Do not order yet: no option meets {'both ' * (len(limits) > 1)}{' and '.join(limits)}."
    risks = ["miss the deadline"] * (not planned.in_time(best.days.high))
    risks += ["break the budget"] * (not planned.affordable(best.outlay.high))
    catch = f", but a slow run would {' and '.join(risks)}" if risks else ""
    narrow = narrow_needs(best.prediction)
    warnings = [f"It only just fits in {memory_named(narrow)}, so try it first."] * bool(narrow)
    warnings += [f"Try it first: {_UNKNOWN_MEMORY}."] * (best.prediction.fits is None)
    warnings += _if_kept_busy(planned, best)
    # Another size of the same machine is no other decision.
    rivals = [one for one in planned.too_close if one.offer != best.offer]
    warnings += [f"Its lead over {one.label} is too small to be sure of." for one in rivals[:1]]
    return " ".join([f"Choose {best.label}{up_front(best)}{catch}.", *warnings])


def _if_kept_busy(planned: Plan, best: Option) -> list[str]:
    """A purchase is cheap for each run only if many others share its price."""
    rental = planned.cheapest_rental
    if not (best.purchase and rental and rental.outlay.expected < best.outlay.expected):
        return []
    rent = rental.money(rental.cost.expected)
    return [f"That pays only if you keep it busy: renting does this one run for {rent}."]


def _fewer_and_no_slower(prediction: Prediction, curve: Curve) -> Prediction | None:
    """The smallest that is about as fast as any smaller size gets."""
    smaller = (point.prediction for point in curve.points if point.gpus < prediction.gpus)
    rivals = [
        one for one in smaller if not one.is_too_large and one.samples_per_s >= prediction.samples_per_s
    ]
    fastest = max((one.samples_per_s for one in rivals), default=0.0)
    return next((one for one in rivals if one.samples_per_s * (1 + WORTH_A_WORD) >= fastest), None)
