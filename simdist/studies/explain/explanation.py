"""Why is this job slow, and what should change?"""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from numbers import Integral
from typing import Any

from simdist.errors import refusal
from simdist.garbage import collector_paused
from simdist.prediction.arguments import at_size, checked_share, opened
from simdist.prediction.baselines.findings import undescribed_runs
from simdist.prediction.baselines.fit import fit_baselines
from simdist.prediction.display import Displayed
from simdist.prediction.draw import Draw
from simdist.prediction.draws import check_repeats
from simdist.prediction.predict import Prediction
from simdist.scenario.loading import Source, located
from simdist.scenario.schema import Scenario
from simdist.studies.explain import summary
from simdist.studies.explain.case import Case, Remedy
from simdist.studies.explain.diagnosis import Diagnosis, diagnose
from simdist.studies.explain.difference import (
    Difference,
    Regression,
    changes_between,
    difference,
    regression_of,
)
from simdist.studies.explain.fixes import Fix, fixes_for, settings_after_hardware, settings_in_turn
from simdist.studies.explain.needs import Need, needs_for
from simdist.studies.explain.parts import UNEXPLAINED, Part, limit_among, loses_little, parts_of
from simdist.studies.explain.timeline import Tracks, tracks_of

_PREDICTIONS = 60  # that an explanation may take: of its fixes, and their combinations


@dataclass(frozen=True)
class Reference:
    name: str
    gpus: int
    step_s: float
    samples_per_s: float
    fits: bool | None


def references_for(case: Case) -> Iterator[Reference]:
    """Smallest first, and last the job itself. Each replica has the job's micro-batches."""
    job, layout = case.job, case.job.layout
    if layout.gpus == 1 and not job.gradients.servers:
        return
    yield Reference(
        "one GPU alone", 1, case.ideal_step_s, case.ideal_samples_per_s, case.alone.prediction.fits
    )
    steps: dict[str, Case | None] = {}
    if job.gradients.servers and layout.data > 1 and (replica := case.on_gpus(layout.gpus // layout.data)):
        one_server = {"sync.servers": 1, "sync.server_replicas": None, "sync.backup_workers": None}
        steps["one worker and one server"] = replica.if_possible(one_server)
    if job.cluster.nodes > 1 and job.cluster.node.gpus > 1 and (node := case.on_gpus(job.cluster.node.gpus)):
        steps["one node"] = node.if_possible({})
    for name, step in (steps | {"this job": case}).items():
        if step:
            own = step.prediction
            yield Reference(name, own.gpus, own.step_s, own.samples_per_s, own.fits)


@dataclass(frozen=True, repr=False)
class Explanation(Displayed):
    """What `explain` found. `summary` says it in sentences."""

    prediction: Prediction
    summary: tuple[str, ...]
    loses_little: bool
    has_fault: bool  # a timed run fell short, and not merely for want of a faster loader
    efficiency: float  # against one GPU alone, at the same micro-batch
    parts: tuple[Part, ...]  # where the step goes, largest first
    limit: Part
    references: tuple[Reference, ...]
    fixes: tuple[Fix, ...]  # best first, those that do not help included
    in_turn: tuple[Fix, ...]  # the settings that add to each other; each includes those before it
    after_hardware: tuple[Fix, ...]  # likewise, the best hardware and the settings that it uncovers
    diagnoses: tuple[Diagnosis, ...]  # of the baselines, smallest first
    needs: tuple[Need, ...]
    target_efficiency: float | None
    difference: Difference | None
    _draw: Draw = field(repr=False, compare=False)

    @property
    def healthy(self) -> bool:
        return bool(self.prediction.fits) and self.loses_little and not self.has_fault

    @property
    def assumed_fault(self) -> str | None:
        """What the largest run that fell short is charged to, if the runs show it."""
        short = [one for one in self.diagnoses if one.candidates]
        return short[-1].culprit.name if short and short[-1].culprit else None

    @cached_property
    def timeline(self) -> Tracks:
        return tracks_of(self._draw)

    def to_dict(self) -> dict[str, Any]:
        """As JSON values."""
        return {
            "summary": list(self.summary),
            "healthy": self.healthy,
            "efficiency": self.efficiency,
            "parts": [asdict(part) for part in self.parts],
            "limit": asdict(self.limit),
            "references": [asdict(reference) for reference in self.references],
            "fixes": [fix.to_dict() for fix in self.fixes],
            "in_turn": [fix.to_dict() for fix in self.in_turn],
            "after_hardware": [fix.to_dict() for fix in self.after_hardware],
            "assumed_fault": self.assumed_fault,
            "diagnoses": [asdict(diagnosis) for diagnosis in self.diagnoses],
            "target_efficiency": self.target_efficiency,
            "needs": [asdict(need) for need in self.needs],
            "difference": self.difference and self.difference.to_dict(),
            "prediction": self.prediction.to_dict(),
        }


def explain(
    scenario: Source,
    *,
    gpus: int | None = None,
    against: Source | int | None = None,
    efficiency: float | str | None = None,
) -> Explanation:
    """Says where a scenario's step goes and what limits it, and simulates each fix that applies.

    `against` is another scenario, or another number of GPUs, whose difference from this one is explained.
    With an `efficiency` such as 0.9, it finds the least bandwidth and the least batch that reach it.
    """
    target = None if efficiency is None else checked_share(efficiency, "efficiency")
    if isinstance(gpus, list | tuple):
        raise refusal("gpus", "expected one size; to compare two, give gpus=16, against=8")
    with opened(scenario) as loaded:
        written = case_of(loaded)
        case = sized(written, gpus)
        if against is None or isinstance(against, int | Integral):
            return explain_case(case, None if against is None else sized(written, against), target)
    with opened(against) as loaded:
        other = sized(case_of(loaded), gpus)
    with located(scenario):
        return explain_case(case, other, target)


def case_of(scenario: Scenario) -> Case:
    """The scenario as it is written, with its baselines fitted."""
    return Case(scenario, fit_baselines(scenario))


def sized(case: Case, gpus: int | None) -> Case:
    """Raises `ScenarioError` if the case cannot run at that size."""
    scenario = at_size(case.scenario, gpus)
    resized = case if gpus is None else Case(scenario, case.fit, changes_between(case.scenario, scenario))
    resized.check()
    return resized


def explain_case(
    case: Case,
    against: Case | None = None,
    efficiency: float | None = None,
    *,
    only: list[Remedy] | None = None,
) -> Explanation:
    """Given `only` some remedies, it tries each of those alone."""
    check_repeats(case.job, _PREDICTIONS if only is None else len(only))
    (parts, draw), prediction = _dissected(case), case.prediction
    fixes, shortfalls = fixes_for(case, only), list(filter(None, map(case.fit.shortfall_of, case.fit.runs)))
    if regression := regression_of(case, against) if against else None:
        fixes = regression.among(fixes)
        shortfalls.append(regression.shortfall)
    combined = fixes if only is None else []
    explanation = Explanation(
        prediction=prediction,
        summary=(),
        loses_little=loses_little(parts, prediction.breakdown_s),
        has_fault=any(not one.charged or one.charged.name != "loader" for one in shortfalls),
        efficiency=case.efficiency,
        parts=tuple(parts),
        limit=limit_among(parts, prediction.bottleneck),
        references=tuple(references_for(case)),
        fixes=_as_written(fixes, case),
        in_turn=_as_written(settings_in_turn(case, combined), case),
        after_hardware=_as_written(settings_after_hardware(case, combined), case),
        diagnoses=tuple(diagnose(case.fit, shortfalls)),
        needs=tuple(needs_for(case, efficiency)) if efficiency else (),
        target_efficiency=efficiency,
        difference=_difference_from(against, prediction, parts, regression) if against else None,
        _draw=draw,
    )
    return replace(explanation, summary=(*undescribed_runs(case.fit), *summary.summary(explanation)))


def _as_written(fixes: list[Fix], case: Case) -> tuple[Fix, ...]:
    """With changes that hold for the scenario as it was written, at its own size."""
    return tuple(replace(fix, changes=fix.changes and {**case.resizing, **fix.changes}) for fix in fixes)


def _difference_from(
    before: Case, after: Prediction, after_parts: list[Part], regression: Regression | None
) -> Difference:
    if regression and not regression.shortfall.charged:  # two fits would differ wherever that was cheapest
        after_parts, _ = _dissected(regression.as_before)
        lost_s = after.step_s - regression.as_before.prediction.step_s
        after_parts.append(Part("unexplained", UNEXPLAINED, lost_s))
    before_parts, _ = _dissected(before)
    return difference(before.prediction, before_parts, after, after_parts)


@collector_paused()
def _dissected(case: Case) -> tuple[list[Part], Draw]:
    """Also gives the draw whose step is the most typical."""
    draws, own = case.simulate(), case.prediction
    return parts_of(draws, own.breakdown_s), min(draws, key=lambda draw: abs(draw.step_s - own.step_s))
