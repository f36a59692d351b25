"""Why a job's report says what it does, for a reader who does not train models."""

import math
from collections.abc import Iterator

from simdist.analysis.explaining.explanation import Explanation
from simdist.analysis.limit import useful_share
from simdist.analysis.planning.plan import Plan
from simdist.analysis.reporting.headline import WORTH_A_CHANGE, WORTH_A_WORD, as_fast
from simdist.analysis.reporting.report import Study
from simdist.scenario.words import count_gpus, uncapitalised
from simdist.views.figures.breakdown import CAUSES
from simdist.views.prediction import memory
from simdist.views.report.pieces import amount

_LEADS = {
    "repair": "By a repair",
    "setting": "By settings alone",
    "hardware": "At some expense",
    "mathematics": "At some risk to how well the model learns",
}


def job_reasons(study: Study) -> list[str]:
    found = study.explanation
    if found.has_fault and not found.prediction.is_too_large:
        return [*_shortfalls(found), _obstacle(found)]
    return [_obstacle(found), *_best_fixes(found), *_no_way_to_fit(study), *_next_size(study)]


def plan_reasons(plan: Plan, study: Study) -> list[str]:
    """A plan tries layouts, and no other setting."""
    free = (fix for fix in study.explanation.fixes if fix.kind == "setting" and fix.gain >= WORTH_A_CHANGE)
    if not (fix := next(free, None)):
        return list(plan.summary)
    more = f"Not counted here: {uncapitalised(fix.action)}, and the job below would run {as_fast(fix.gain)}."
    return [*plan.summary, more]


def _shortfalls(found: Explanation) -> Iterator[str]:
    for one in found.diagnoses:
        if one.candidates:
            cause = f"The runs point to {one.culprit.name}." if one.culprit else "The runs cannot tell why."
            yield (
                f"The timed run on {count_gpus(one.gpus)} reached {amount(one.measured_samples_per_s)} "
                f"samples a second, where {amount(one.expected_samples_per_s)} was to be expected. {cause}"
            )


def _obstacle(found: Explanation) -> str:
    own, limit = found.prediction, found.limit
    if own.is_too_large:
        needed, capacity = memory(own.memory_needed_bytes), memory(own.memory_capacity_bytes)
        return f"A GPU would need {needed}, and has {capacity}."
    words = f"Useful work fills {useful_share(own.breakdown_s):.0%} of the time."
    share = own.breakdown_s.get(own.bottleneck, 0.0) / own.step_s
    if share < WORTH_A_WORD:
        return words
    if limit.cause == "unexplained":
        return f"{words} The largest loss, {share:.0%}, is unexplained."
    doing = CAUSES[limit.cause][0]
    return f"{words} The largest loss, {share:.0%}, is spent {doing}, mostly because of {limit.resource}."


def _best_fixes(found: Explanation) -> Iterator[str]:
    """The best at each price, if it beats those at a lower one. A repair does not hide a setting."""
    fits = not found.prediction.is_too_large
    to_beat = least = 0.0 if fits else -math.inf
    for price, lead in _LEADS.items():
        alone = [fix for fix in found.fixes if fix.kind == price][:1]
        taken = found.in_turn if price == "setting" and found.in_turn else alone
        if not taken or taken[-1].gain < (least if price == "setting" else to_beat) + WORTH_A_WORD:
            continue
        best, actions = taken[-1], [fix.action for fix in taken]
        outcome = f"{'run' if fits else 'fit, and run'} {as_fast(best.gain)}"
        steps = "; ".join(map(uncapitalised, actions))
        yield f"{lead}: {steps}. The job would {outcome}. {best.hint}".strip()
        to_beat = max(to_beat, best.gain)


def _no_way_to_fit(study: Study) -> Iterator[str]:
    if study.explanation.prediction.is_too_large and not (study.explanation.fixes or study.left_out):
        yield "No single change makes it fit. The command “simdist search” tries many together."


def _next_size(study: Study) -> Iterator[str]:
    own = study.explanation.prediction
    larger = (point.prediction for point in study.curve.points if point.gpus > own.gpus)
    if not own.is_too_large and (more := next((one for one in larger if not one.is_too_large), None)):
        gain = more.samples_per_s / own.samples_per_s - 1
        extra = (more.gpus / own.gpus) / (1 + gain) - 1
        price = f"{extra:.0%} more" if extra >= 0.005 else "no more"
        yield f"On {count_gpus(more.gpus)} it would run {as_fast(gain)}, for {price} GPU time in all."
