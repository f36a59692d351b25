"""Gathers all that a report says, of one job or of a plan."""

from collections.abc import Iterable
from dataclasses import dataclass

from simdist.analysis.baselines import fit_baselines
from simdist.analysis.explaining.case import Case
from simdist.analysis.explaining.explanation import Explanation, case_of, explain_case, sized
from simdist.analysis.given import checked_sizes
from simdist.analysis.interval import unvalidated
from simdist.analysis.planning.options import Option
from simdist.analysis.planning.plan import Plan, plan
from simdist.analysis.pooling.workers import Progress, Scheduler, pool
from simdist.analysis.reporting.allowance import allowance_for
from simdist.analysis.reporting.assumptions import Assumption, settings_of
from simdist.analysis.reporting.authorship import Authorship, of_job, of_option
from simdist.analysis.reporting.headline import job_headline, plan_headline
from simdist.analysis.reporting.sizes import curve_through, sizes_around
from simdist.analysis.reporting.speeds import speeds_of
from simdist.analysis.scaling import Curve, curve_of
from simdist.scenario.errors import LayoutError, Problem, ScenarioError
from simdist.scenario.loading import override
from simdist.scenario.schema import Scenario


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
