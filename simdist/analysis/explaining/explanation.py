"""Why is this job slow, and what should change?"""

from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any

from simdist.analysis.baselines import fit_baselines
from simdist.analysis.draws import Draw, simulate_draws
from simdist.analysis.explaining import sentences
from simdist.analysis.explaining.case import Case
from simdist.analysis.explaining.diagnosis import Diagnosis, diagnose
from simdist.analysis.explaining.difference import Difference, difference
from simdist.analysis.explaining.fixes import Fix, fixes_for, settings_in_turn
from simdist.analysis.explaining.parts import UNEVENNESS, Part, parts_of
from simdist.analysis.explaining.references import Reference, references_for
from simdist.analysis.explaining.targets import Need, needs_for
from simdist.analysis.predict import Prediction, predict_simulated
from simdist.analysis.shown import Shown
from simdist.analysis.steady_state import collector_paused, measure
from simdist.analysis.tracks import Tracks, tracks_of
from simdist.job.resizing import with_gpus
from simdist.job.resolve import NAME_CHECKS
from simdist.scenario.errors import Problem, ScenarioError
from simdist.scenario.loading import Source, load, located

HEALTHY_LOSS = 0.1  # of the step, beyond the unevenness that every job has
_UNEVEN = 0.5  # GPUs that the baselines show to be less even than this have a fault
_USEFUL = ("compute", "optimizer")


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
    diagnoses: tuple[Diagnosis, ...]  # of the baselines, smallest first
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
    efficiency: float | None = None,
) -> Explanation:
    """Says where a scenario's step goes and what limits it, and simulates each fix that applies.

    `against` is another scenario, or another number of GPUs, whose difference from this one is explained.
    With an `efficiency` such as 0.9, it finds the least bandwidth and the least batch that reach it.
    """
    with located(scenario):
        written = case_of(scenario)
        case = sized(written, gpus)
        if against is None or isinstance(against, int):
            return explain_case(case, None if against is None else sized(written, against), efficiency)
    with located(against):
        other = sized(case_of(against), gpus)
    with located(scenario):
        return explain_case(case, other, efficiency)


def case_of(source: Source) -> Case:
    loaded = load(source, checks=NAME_CHECKS)
    return Case(loaded, fit_baselines(loaded))


def sized(case: Case, gpus: int | None) -> Case:
    """Raises `ScenarioError` if the case cannot run at that size."""
    if isinstance(gpus, bool) or not isinstance(gpus, int | None):
        raise ScenarioError(Problem("", f"expected a whole number, not {gpus!r}", "gpus"))
    resized = case if gpus is None else Case(with_gpus(case.scenario, gpus), case.fit)
    resized.check()
    return resized


@collector_paused()
def explain_case(case: Case, against: Case | None = None, efficiency: float | None = None) -> Explanation:
    if efficiency is not None and not (isinstance(efficiency, int | float) and 0 < efficiency < 1):
        raise ScenarioError(
            Problem("", f"expected a share between 0 and 1, not {efficiency!r}", "efficiency")
        )
    prediction, parts, draw = _dissected(case)
    evenness = case.fit.factors_for(case.resolved).evenness
    lost = [
        part
        for part in parts
        if part.cause not in _USEFUL and (part.resource != UNEVENNESS or evenness < _UNEVEN)
    ]
    is_losing = sum(part.seconds for part in lost) > HEALTHY_LOSS * prediction.step_s
    fixes, diagnoses = fixes_for(case), tuple(diagnose(case.fit.runs))
    found = Explanation(
        prediction=prediction,
        summary=(),
        healthy=prediction.fits and not is_losing and not any(one.candidates for one in diagnoses),
        efficiency=case.efficiency,
        parts=tuple(parts),
        limit=_limit(lost) if is_losing else _the_gpus(prediction),
        references=tuple(references_for(case)),
        fixes=tuple(fixes),
        in_turn=tuple(settings_in_turn(case, fixes)),
        diagnoses=diagnoses,
        needs=tuple(needs_for(case, efficiency)) if efficiency else (),
        target_efficiency=efficiency,
        difference=difference(*_dissected(against)[:2], prediction, parts) if against else None,
        _draw=draw,
    )
    return replace(found, summary=tuple(sentences.summary(found)))


def _dissected(case: Case) -> tuple[Prediction, list[Part], Draw]:
    """Also gives the draw whose step is the most typical."""
    draws = list(simulate_draws(case.job))
    state = measure(draws)
    case.remember(predict_simulated(case.resolved, case.fit, case.job, state)[0])
    typical = min(draws, key=lambda draw: abs(draw.step_s - state.step_s))
    return case.prediction, parts_of(draws, state.breakdown_s), typical


def _limit(lost: list[Part]) -> Part:
    """One link may hold up several kinds of traffic."""

    def all_of(part: Part) -> float:
        return sum(other.seconds for other in lost if other.resource == part.resource)

    worst = max(lost, key=all_of)
    return replace(worst, seconds=all_of(worst))


def _the_gpus(prediction: Prediction) -> Part:
    seconds = sum(prediction.breakdown_s[cause] for cause in _USEFUL)
    return Part("compute", "the GPUs", seconds, seconds / prediction.step_s)
