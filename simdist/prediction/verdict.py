"""The one sentence that says where scaling stops paying, and what limits it."""

from collections.abc import Mapping, Sequence

from simdist.formatting import capitalised, count_gpus, format_number, sizes_in_words
from simdist.prediction.bottleneck import CAUSE_NAMES, losses_s
from simdist.prediction.predict import Prediction
from simdist.schedules.input_feed import LOADER_LINK

# More GPUs pay while each added one brings at least this share of what one of the first did.
WORTHWHILE_SHARE = 0.5
_NEARLY_IDEAL = 0.95
_NEGLIGIBLE = 0.02
_VERY_BUSY = 0.5
_LARGE_LOSS = 0.25


def verdict(predictions: Sequence[Prediction]) -> str:
    """Judges predictions of one job, smallest first. Only those that fit count, if any does."""
    if not predictions:
        return "The layout works at none of these sizes."
    fitting = [prediction for prediction in predictions if not prediction.is_too_large]
    if not fitting:
        lead = "Out of memory" + " at every size" * (len(predictions) > 1)
        return f"{lead}. If it did fit, {_judge(predictions)}."
    sentence = _judge(fitting)
    if too_large := [prediction.gpus for prediction in predictions if prediction.is_too_large]:
        return f"Out of memory on {sizes_in_words(too_large)}. {capitalised(sentence)}."
    return f"{capitalised(sentence)}."


def last_paying_size(samples_per_s: Mapping[int, float]) -> int:
    """Of a job's rates by number of GPUs, the number beyond which more are not worth adding."""
    fewest = min(samples_per_s)
    price_of_a_gpu = WORTHWHILE_SHARE * samples_per_s[fewest] / fewest
    return max(samples_per_s, key=lambda gpus: samples_per_s[gpus] - price_of_a_gpu * gpus)


def lost_share(prediction: Prediction) -> float:
    """Of the step, to its bottleneck."""
    return prediction.breakdown_s.get(prediction.bottleneck, 0) / prediction.step_s


def loss_in_words(prediction: Prediction) -> str:
    """`40% of the step goes to gradient sync over the network card`."""
    if (share := lost_share(prediction)) < _NEGLIGIBLE:
        return "almost no time is lost"
    return f"{share:.0%} of the step goes to {_describe(prediction.bottleneck, prediction)}"


def _judge(curve: Sequence[Prediction]) -> str:
    if len(curve) == 1:
        return _one_size(curve[0])
    first = curve[0]
    size = last_paying_size({point.gpus: point.samples_per_s for point in curve})
    knee = next(point for point in curve if point.gpus == size)
    if knee is curve[-1]:
        return _pays_throughout(first, knee)
    return _stops_paying(first, knee, [point for point in curve if point.gpus > knee.gpus])


def _one_size(only: Prediction) -> str:
    return f"on {count_gpus(only.gpus)}, {loss_in_words(only)}"


def _pays_throughout(first: Prediction, last: Prediction) -> str:
    efficiency = _gain(first, last) * first.gpus / last.gpus
    sentence = f"scaling still pays at {_reached(first, last)}, with {efficiency:.0%} scaling efficiency"
    if efficiency <= _NEARLY_IDEAL:
        return f"{sentence}; the main loss is {_main_loss(first, last)}"
    return f"{sentence}, but {_one_size(last)}" if lost_share(last) > _LARGE_LOSS else sentence


def _stops_paying(first: Prediction, knee: Prediction, beyond: Sequence[Prediction]) -> str:
    after, last = beyond[0], beyond[-1]
    place = count_gpus(knee.gpus) if knee is first else _reached(first, knee)
    place = f"after {place}" if after.gpus <= 2 * knee.gpus else f"somewhere after {place}"
    reason = f"{after.gpus:,} are {_faster(knee, after)}, limited by {_main_loss(knee, after)}"
    fastest = max(beyond, key=lambda point: point.samples_per_s)
    if fastest is not after and _gain(knee, fastest) > 1 + _NEGLIGIBLE:
        return f"scaling pays poorly {place}: {reason}; {fastest.gpus:,} reach {_times(first, fastest)}"
    if _gain(first, last) < 1 - _NEGLIGIBLE and (knee is not first or last is not after):
        reason += f"; even {last.gpus:,} are slower than {first.gpus:,}"
    return f"scaling stops paying {place}: {reason}"


def _reached(first: Prediction, point: Prediction) -> str:
    return f"{count_gpus(point.gpus)} ({_times(first, point)} the rate of {first.gpus:,})"


def _main_loss(smaller: Prediction, larger: Prediction) -> str:
    """The larger job's bottleneck, unless all its losses are too small to account for its poor scaling."""
    inefficiency = 1 - _gain(smaller, larger) * smaller.gpus / larger.gpus
    if sum(losses_s(larger.breakdown_s).values()) / larger.step_s < inefficiency / 2:
        return "the smaller share of the work that each GPU has"
    return _describe(larger.bottleneck, larger)


def _describe(cause: str, point: Prediction) -> str:
    """The cause, with the busiest link if that is busy for long enough to account for it."""
    link, traffic = point.busiest_link, ("gradient_sync", "model_traffic")
    if not link or link.name == LOADER_LINK or cause not in traffic:
        return CAUSE_NAMES[cause]
    # Beside the other kind of traffic, a link has to be very busy to be blamed for this one.
    least = _VERY_BUSY if all(point.breakdown_s[kind] for kind in traffic) else 0.0
    if link.utilisation >= max(least, point.breakdown_s[cause] / point.step_s / 2):
        return f"{CAUSE_NAMES[cause]} over {link.name}"
    return CAUSE_NAMES[cause]


def _gain(before: Prediction, after: Prediction) -> float:
    return after.samples_per_s / before.samples_per_s


def _times(before: Prediction, after: Prediction) -> str:
    return f"{format_number(_gain(before, after))}×"


def _faster(before: Prediction, after: Prediction) -> str:
    gain = _gain(before, after)
    if abs(gain - 1) < 0.01:
        return "no faster"
    if gain > 1:
        return f"only {_times(before, after)} as fast" if gain >= 2 else f"only {gain - 1:.0%} faster"
    return f"{_times(after, before)} slower" if gain <= 0.5 else f"{1 - gain:.0%} slower"
