"""The decision that a report leads with."""

from simdist.analysis.explaining.explanation import Explanation
from simdist.analysis.explaining.fixes import Fix
from simdist.analysis.limit import useful_share
from simdist.analysis.planning.options import Option
from simdist.analysis.planning.phrases import money, up_front
from simdist.analysis.planning.plan import Plan
from simdist.analysis.predict import Prediction
from simdist.analysis.scaling import Curve
from simdist.analysis.search.found import LITTLE_SPARE
from simdist.scenario.words import count_gpus, format_number

WORTH_A_CHANGE = 0.1  # a smaller gain does not make the headline
WORTH_A_WORD = 0.05  # as a gain, or as a share of the step
_UNKNOWN_MEMORY = "a parameter count does not say whether the job fits in GPU memory"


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
