"""Why is this job slow, and what should change?"""

from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from numbers import Integral
from typing import Any

from simdist.analysis.baselines import fit_baselines
from simdist.analysis.draws import Draw, check_repeats
from simdist.analysis.explaining import sentences
from simdist.analysis.explaining.case import Case
from simdist.analysis.explaining.diagnosis import Diagnosis, Reading, diagnose
from simdist.analysis.explaining.difference import Difference, difference
from simdist.analysis.explaining.fixes import Fix, fixes_for, settings_after_hardware, settings_in_turn
from simdist.analysis.explaining.limit import limit_among
from simdist.analysis.explaining.parts import Part, parts_of
from simdist.analysis.explaining.references import Reference, references_for
from simdist.analysis.explaining.remedy import Remedy
from simdist.analysis.explaining.targets import Need, needs_for
from simdist.analysis.findings import undescribed_runs
from simdist.analysis.given import at_size, checked_share, opened
from simdist.analysis.predict import Prediction
from simdist.analysis.shown import Shown
from simdist.analysis.steady_state import collector_paused
from simdist.analysis.tracks import Tracks, tracks_of
from simdist.scenario.loading import Source, located
from simdist.scenario.schema import Scenario

_SAME_STEP = 0.05


@dataclass(frozen=True, repr=False)
class Explanation(Shown):
    """What `explain` found. `summary` says it in sentences."""

    prediction: Prediction
    summary: tuple[str, ...]
    healthy: bool
    efficiency: float  # against one GPU alone, at the same micro-batch
    parts: tuple[Part, ...]  # where the step goes, largest first
    limit: Part
    references: tuple[Reference, ...]
    fixes: tuple[Fix, ...]  # best first, those that do not help included
    in_turn: tuple[Fix, ...]  # the settings that add to each other; each includes those before it
    after_hardware: tuple[Fix, ...]  # likewise, the best hardware and the settings that it uncovers
    diagnoses: tuple[Diagnosis, ...]  # of the baselines, smallest first
    assumed_fault: str | None  # the candidate that all the rest takes to be true
    departs_from_fit: bool  # that is not what `predict` makes of the baselines
    needs: tuple[Need, ...]
    target_efficiency: float | None
    difference: Difference | None
    _draw: Draw = field(repr=False, compare=False)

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
    return Case(scenario, fit_baselines(scenario))


def sized(case: Case, gpus: int | None) -> Case:
    """Raises `ScenarioError` if the case cannot run at that size."""
    resized = case if gpus is None else Case(at_size(case.scenario, gpus), case.fit)
    resized.check()
    return resized


def explain_case(
    case: Case,
    against: Case | None = None,
    efficiency: float | None = None,
    *,
    as_fitted: bool = False,
    only: list[Remedy] | None = None,
) -> Explanation:
    """`as_fitted` keeps to `predict`'s reading of the baselines, even where another fault is likelier.

    Given `only` some remedies, it tries each of those alone.
    """
    check_repeats(case.job, 60 if only is None else len(only))  # fixes, and their combinations
    diagnoses, reading = diagnose(case.fit.runs)
    case, against, assumed_fault = _as_diagnosed(case, against, None if as_fitted else reading)
    (parts, draw), prediction = _dissected(case), case.prediction
    limit, fixes = limit_among(parts, prediction.step_s), fixes_for(case, only)
    combined = fixes if only is None else []
    found = Explanation(
        prediction=prediction,
        summary=(),
        healthy=prediction.fits and limit.cause == "compute" and not any(one.candidates for one in diagnoses),
        efficiency=case.efficiency,
        parts=tuple(parts),
        limit=limit,
        references=tuple(references_for(case)),
        fixes=tuple(fixes),
        in_turn=tuple(settings_in_turn(case, combined)),
        after_hardware=tuple(settings_after_hardware(case, combined)),
        diagnoses=diagnoses,
        assumed_fault=assumed_fault,
        departs_from_fit=case.fault is not None,
        needs=tuple(needs_for(case, efficiency)) if efficiency else (),
        target_efficiency=efficiency,
        difference=_difference_from(against, prediction, parts) if against else None,
        _draw=draw,
    )
    return replace(found, summary=(*undescribed_runs(case.fit), *sentences.summary(found)))


def _as_diagnosed(
    case: Case, against: Case | None, reading: Reading | None
) -> tuple[Case, Case | None, str | None]:
    """The fit knows only a few factors. A likelier fault that gives the same step takes its place."""
    if reading is None:
        return case, against, None
    speeds = {name: estimate.speed for name, estimate in case.fit.estimates_for(case.resolved).items()}
    if reading.factor and reading.factor == min(speeds, key=speeds.__getitem__, default=None):
        return case, against, reading.name
    faulty = Case(case.scenario, reading.fit, reading.fault)
    if abs(faulty.prediction.step_s / case.prediction.step_s - 1) > _SAME_STEP:
        return case, against, None
    if against and against.fit is case.fit:
        against = Case(against.scenario, reading.fit, reading.fault)
    return faulty, against, reading.name


def _difference_from(before: Case, after: Prediction, after_parts: list[Part]) -> Difference:
    before_parts, _ = _dissected(before)
    return difference(before.prediction, before_parts, after, after_parts)


@collector_paused()
def _dissected(case: Case) -> tuple[list[Part], Draw]:
    """Also gives the draw whose step is the most typical."""
    draws, own = case.simulate(), case.prediction
    return parts_of(draws, own.breakdown_s), min(draws, key=lambda draw: abs(draw.step_s - own.step_s))
