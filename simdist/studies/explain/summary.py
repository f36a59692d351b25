"""An explanation in plain words."""

import math
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from simdist.advice import command
from simdist.formatting import (
    capitalised,
    count_gpus,
    either,
    format_duration,
    format_number,
    format_size,
    uncapitalised,
)
from simdist.prediction.bottleneck import CAUSE_NAMES, useful_share
from simdist.prediction.predict import Prediction
from simdist.studies.explain.case import Kind
from simdist.studies.explain.diagnosis import Diagnosis
from simdist.studies.explain.difference import Difference
from simdist.studies.explain.fixes import Fix
from simdist.studies.explain.parts import MESSAGE_DELAY, Part

if TYPE_CHECKING:
    from simdist.studies.explain.explanation import Explanation


WORTH_A_WORD = 0.05  # of a step, or as a gain
_MUCH_MORE = 0.2
_ONE_CONNECTION = (
    " NCCL is on TCP, where one connection carries much less than a fast card can. Its variables "
    "NCCL_SOCKET_NTHREADS and NCCL_NSOCKS_PERTHREAD open more, which simdist does not predict."
)
_CATCHES = {
    "setting": "",
    "hardware": " That may cost money.",
    "mathematics": " That may affect convergence.",
}


def summary(explanation: "Explanation") -> Iterator[str]:
    """The findings in sentences: the answer, then why, then what to do."""
    own = explanation.prediction
    if own.is_too_large:
        yield from _memory(own, explanation.fixes)
    if explanation.difference:
        yield from _difference(explanation.difference)
    if not own.is_too_large:
        yield _no_limit(explanation) if explanation.loses_little else _limit(explanation)
    yield _pace(explanation)
    # Of the runs that fell short in the same way, the largest speaks for all.
    short = {one.culprit and one.culprit.name: one for one in explanation.diagnoses if one.candidates}
    # If a repair would help, nothing is as fast as it should be.
    is_mendable = any(fix.kind == "repair" and fix.helps for fix in explanation.fixes)
    yield from map(_diagnosis, [*short.values()][::-1] or (() if is_mendable else explanation.diagnoses[-1:]))
    if own.is_too_large:
        return
    if (
        explanation.limit.cause == "unexplained"
        and None in short
        and not (is_mendable or explanation.loses_little)
    ):
        yield "No gain can be promised until its cause is known. Add the next measurement as a baseline."
    else:
        yield from _advice(explanation)
    if own.fits is None:
        yield "Whether it fits in memory is not known, since a parameter count does not give the activations."


def best_fix(explanation: "Explanation", kind: Kind, least_gain: float = -math.inf) -> Fix | None:
    """The best single fix of a kind, among those that gain at least so much."""
    return next((fix for fix in explanation.fixes if fix.kind == kind and fix.gain >= least_gain), None)


def best_steps(explanation: "Explanation", kind: Kind, least_gain: float = -math.inf) -> tuple[Fix, ...]:
    """Like `best_fix`, but settings that add up are taken together. The last step has the whole gain."""
    if kind == "setting" and explanation.in_turn and explanation.in_turn[-1].gain >= least_gain:
        return explanation.in_turn
    return (fix,) if (fix := best_fix(explanation, kind, least_gain)) else ()


def actions_in_words(fixes: Iterable[Fix]) -> str:
    """Their actions as a list within a sentence."""
    return "; ".join(uncapitalised(fix.action) for fix in fixes)


def gain_in_words(gain: float) -> str:
    """`+12%`, or from twice as fast on, `2.5×`."""
    return (
        f"{format_number(1 + gain)}×" if gain >= 1 else f"{gain:+.0%}".replace("-0%", "+0%").replace("-", "−")
    )


def as_fast(gain: float) -> str:
    """`2.5 times as fast`, `12% faster` or `4% slower`."""
    if abs(gain) < 0.005:
        return "as fast"
    if gain >= 1:
        return f"{format_number(1 + gain)} times as fast"
    if gain <= -0.5:
        return f"{format_number(1 / (1 + gain))} times slower"
    return f"{gain:.0%} faster" if gain > 0 else f"{-gain:.0%} slower"


def _pace(explanation: "Explanation") -> str:
    own = explanation.prediction
    pace = "If it did fit, a step would take" if own.is_too_large else "A step takes"
    pace += f" {format_duration(own.step_s)} on {count_gpus(own.gpus)}"
    pace += f": {format_number(own.samples_per_s)} samples/s"
    pace += f" ({format_number(own.tokens_per_s)} tokens/s)" if own.tokens_per_s else ""
    if not explanation.references:
        return f"{pace}."
    pace += f", at {explanation.efficiency:.0%} scaling efficiency."
    beaten = [
        one
        for one in explanation.references
        if one.samples_per_s > own.samples_per_s and one.fits is not False
    ]
    if fastest := max(beaten, key=lambda one: one.samples_per_s, default=None):
        return (
            f"{pace} That is slower than {fastest.name} ({format_number(fastest.samples_per_s)} samples/s)."
        )
    return pace


def _no_limit(explanation: "Explanation") -> str:
    own = explanation.prediction
    lead = "This job is healthy" if explanation.healthy else "Little time is lost"
    sentence = f"{lead}: the GPUs do useful work for {useful_share(own.breakdown_s):.0%} of the step"
    if (uneven := own.breakdown_s["straggler"] / own.step_s) > WORTH_A_WORD:
        sentence += f", and wait for the slowest for {uneven:.0%}"
    return f"{sentence}."


def _limit(explanation: "Explanation") -> str:
    limit, own = explanation.limit, explanation.prediction
    cause_s = own.breakdown_s[limit.cause]
    if cause_s <= 2 * WORTH_A_WORD * own.step_s:
        sentence = f"The losses are spread out. The largest is {limit.resource}"
    elif cause_s <= 1.5 * limit.seconds:
        sentence = f"The bottleneck is {limit.resource}"
    else:
        whole = f"{CAUSE_NAMES[limit.cause]}, at {cause_s / own.step_s:.0%} of the step"
        sentence = f"The bottleneck is {whole}. Its largest part is {limit.resource}"
    if limit.busy is not None:
        sentence += f", busy for {limit.busy:.0%} of the step"
    elif limit.resource == MESSAGE_DELAY and own.busiest_link:
        sentence += f"; no link is more than {own.busiest_link.utilisation:.0%} busy"
    sentence += f". It costs {_cost(limit, own)}"
    others = (
        part for part in explanation.parts if part.resource != limit.resource and part.cause != "compute"
    )
    second = next(others, None)
    if second and second.seconds > WORTH_A_WORD * own.step_s:
        sentence += f"; another {_cost(second, own)} goes to {second.resource}"
    return f"{sentence}." + _ONE_CONNECTION * (limit.resource == "a single NCCL connection")


def _cost(part: Part, own: Prediction) -> str:
    return f"{format_duration(part.seconds)} ({part.seconds / own.step_s:.0%})"


def _advice(explanation: "Explanation") -> Iterator[str]:
    """A repair comes first, since whatever is bought would be credited with it."""
    if repair := best_fix(explanation, "repair", WORTH_A_WORD):
        yield f"Before anything else, {_priced(repair)}. {repair.hint}".strip()
    if free := best_fix(explanation, "setting", WORTH_A_WORD):
        yield f"The best free fix: {_priced(free)}."
    if len(steps := best_steps(explanation, "setting", WORTH_A_WORD)) > 1:
        free = steps[-1]
        yield f"Together, these free fixes make it {as_fast(free.gain)}: {actions_in_words(steps)}."
    so_far = [fix.gain for fix in (free, repair) if fix] + [0.0] * (
        explanation.loses_little and not explanation.has_fault
    )
    least = max((1 + max(so_far)) * (1 + _MUCH_MORE) - 1 if so_far else 0.0, WORTH_A_WORD)
    if best := best_fix(explanation, "hardware", least) or best_fix(explanation, "mathematics", least):
        lead = "To gain more" if so_far else "No setting helps much. Instead"
        yield f"{lead}, {_priced(best)}.{_CATCHES[best.kind]}"
        if explanation.after_hardware and explanation.after_hardware[0] is best:
            gain = as_fast(explanation.after_hardware[-1].gain)
            actions = actions_in_words(explanation.after_hardware[1:])
            yield f"Then these help too ({gain} in all): {actions}."
    elif not so_far:
        yield f"No fix that simdist tried gains {WORTH_A_WORD:.0%} alone."
    if explanation.prediction.scenario.model.capture and not explanation.loses_little:
        yield "Changes to the script, such as its batch or sharding, were not tried: each needs a capture."


def _priced(fix: Fix) -> str:
    return f"{uncapitalised(fix.action)} ({as_fast(fix.gain)})"


def _memory(own: Prediction, fixes: tuple[Fix, ...]) -> Iterator[str]:
    part, size_bytes = max(own.memory_by_part.items(), key=lambda item: item[1])
    sizes = (
        own.memory_needed_bytes,
        own.memory_capacity_bytes,
        size_bytes,
        own.host_memory_bytes,
        own.host_capacity_bytes or 0,
    )
    needed, capacity, largest, offloaded, ram = (format_size(size, binary=True) for size in sizes)
    if own.memory_needed_bytes > own.memory_capacity_bytes:
        yield (
            f"Out of memory: a GPU needs {needed}, and has {capacity}. "
            f"The peak is in {own.memory_peak}, and its largest part is the {part}, at {largest}."
        )
    else:
        yield f"Out of host memory: offloading needs {offloaded} of RAM on a node, which has {ram}."
    if fixes:
        best, speed = fixes[0], as_fast(fixes[0].gain)
        cost = "That costs no speed." if speed == "as fast" else f"It is then {speed}."
        yield f"To make it fit, {uncapitalised(best.action)}. {cost}{_CATCHES[best.kind]}"
    elif own.scenario.model.capture:
        yield "Lower the batch in the script, or recompute or shard there, and capture it again."
    else:
        yield f"Nothing that simdist tried makes it fit; {command('search')} tries whole layouts."


def _diagnosis(diagnosis: Diagnosis) -> str:
    measured, expected = diagnosis.measured_samples_per_s, diagnosis.expected_samples_per_s
    low, high = map(
        format_number, (diagnosis.expected_samples_per_s_low, diagnosis.expected_samples_per_s_high)
    )
    smaller = (
        "the others"
        if len(diagnosis.anchored_on) > 1
        else "".join(f"baseline {n}" for n in diagnosis.anchored_on)
    )
    basis = smaller and f"going by {smaller}, "
    sentence = (
        f"Baseline {diagnosis.baseline} ran at {format_number(measured)} samples/s "
        f"on {count_gpus(diagnosis.gpus)}; {basis}it should reach {format_number(expected)}"
    )
    if not diagnosis.candidates:
        verdict = "about as fast as it should be"
        if measured > diagnosis.expected_samples_per_s_high:
            verdict = "faster than expected"
        elif measured < diagnosis.expected_samples_per_s_low:
            verdict = "a little slow, though by no more than simdist may be wrong"
        return f"{sentence} ({low} to {high}), so it is {verdict}."
    sentence += f", so it is {1 - measured / expected:.0%} short."
    if culprit := diagnosis.culprit:
        sentence += f" The runs point to {culprit.name}, which {culprit.claim}."
    elif len(possible := [one.name for one in diagnosis.candidates if one.likelihood == "possible"]) > 1:
        sentence += f" The timed runs cannot tell why: it could be {either(possible)}."
    else:
        but = f", unless it is {possible[0]}" if possible else ""
        return (
            f"{sentence} No usual fault accounts for that{but}. Check that each baseline describes its run."
        )
    if diagnosis.experiments:
        lead = "To rule out the other suspects" if culprit else "To tell these apart"
        sentence += f" {lead}, first {uncapitalised(diagnosis.experiments[0].action)}."
    return sentence


def _difference(difference: Difference) -> Iterator[str]:
    before, after, ratio = difference.before, difference.after, difference.before_s / difference.after.step_s
    by_size = before.gpus != after.gpus
    this, that = (f"on {count_gpus(one.gpus)}" for one in (after, before))
    speed = as_fast(ratio - 1)
    speed += " as" if speed.endswith("as fast") else " than"
    yield f"{capitalised(this)} it is {speed} {that}." if by_size else f"It is {speed} before the change."
    gap_s = sum(part.seconds for part in difference.parts)
    if abs(gap_s) < WORTH_A_WORD * after.step_s:
        return
    main = max(difference.parts, key=lambda part: part.seconds * gap_s)
    rate = f"At the speed that each GPU has {that}" if by_size else "At the earlier speed"
    would, does = map(format_duration, (after.step_s - gap_s, after.step_s))
    cause = f"The largest difference is in {CAUSE_NAMES[main.cause]}: {main.resource}."
    cause = "The timed runs do not show why." if main.cause == "unexplained" else cause
    yield f"{rate}, its step would take {would}, not {does}. {cause}"
