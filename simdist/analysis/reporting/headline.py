"""The decision, in one sentence."""

from simdist.analysis.explaining.explanation import Explanation
from simdist.analysis.explaining.fixes import Fix
from simdist.analysis.planning.plan import Plan
from simdist.analysis.scaling import Curve
from simdist.analysis.verdict import count_gpus
from simdist.scenario.units import format_number

WORTH_A_CHANGE = 0.1  # a smaller gain does not make the headline
WORTH_A_WORD = 0.05  # as a gain, or as a share of the step


def job_headline(found: Explanation, curve: Curve) -> str:
    own = found.prediction
    if not own.fits:
        return "Do not order this as it stands: the job does not fit in GPU memory."
    if any(one.candidates for one in found.diagnoses):
        return "Find the fault before you buy more: a timed run was slower than its hardware should be."
    rivals = [point.prediction for point in curve.points if point.gpus < own.gpus and point.prediction.fits]
    fewer = max(rivals, key=lambda one: one.samples_per_s, default=None)
    if fewer and (gain := fewer.samples_per_s / own.samples_per_s - 1) >= 0:
        return f"Do not pay for {own.gpus:,} GPUs as things stand: {fewer.gpus:,} would run {as_fast(gain)}."
    worthwhile = [fix for fix in (*found.fixes, *found.in_turn) if fix.gain >= WORTH_A_CHANGE]
    if free := _best([fix for fix in worthwhile if fix.price == "setting"]):
        return f"Change the settings first: at no cost, the job would run {as_fast(free.gain)}."
    if found.healthy:
        return f"Go ahead: the job fits on {count_gpus(own.gpus)}, and little of the time is lost."
    useful_s = own.breakdown_s["compute"] + own.breakdown_s["optimizer"]
    lead = f"The job fits, but its GPUs do no useful work for {1 - useful_s / own.step_s:.0%} of the time"
    if bought := _best([fix for fix in worthwhile if fix.price == "hardware"]):
        return f"{lead}. Get a price for other hardware, on which it would run {as_fast(bought.gain)}."
    return f"{lead}. Budget for that: no simple change of settings or hardware wins much back."


def plan_headline(found: Plan) -> str:
    if not found.options:
        return "Do not order yet: none of these machines can run the job."
    if not (best := found.recommended):
        limits = ["the deadline"] * bool(found.deadline_days) + ["the budget"] * bool(found.budget)
        return f"Do not order yet: no option meets {'both ' * (len(limits) > 1)}{' and '.join(limits)}."
    risks = ["miss the deadline"] * (not found.in_time(best.days.high))
    risks += ["break the budget"] * (not found.affordable(best.cost.high))
    catch = f", but a slow run would {' and '.join(risks)}" if risks else ""
    return f"Choose {best.label}{catch}."


def _best(fixes: list[Fix]) -> Fix | None:
    return max(fixes, key=lambda fix: fix.gain, default=None)


def as_fast(gain: float) -> str:
    """`2.5 times as fast`, `12% faster` or `4% slower`."""
    if abs(gain) < 0.005:
        return "as fast"
    if gain >= 1:
        return f"{format_number(1 + gain)} times as fast"
    return f"{gain:.0%} faster" if gain > 0 else f"{-gain:.0%} slower"
