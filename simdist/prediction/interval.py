"""The interval that holds 80% of real runs, and the range in which that has been checked."""

import math
from collections.abc import Mapping

from simdist.job.resolve import Resolved
from simdist.prediction.exposure import EIGHTY_PERCENT, Exposure

UNVALIDATED_WIDENING = 1.5  # a judgement, since there is nothing to fit it to
CALIBRATED_SHARE = 0.6  # of the way from a baseline's spread of compute to a blind one; a judgement too

# What the shipped tables of runs cover.
VALIDATED_GPUS = 16384
VALIDATED_GENERATIONS = (
    "kepler",
    "pascal",
    "volta",
    "turing",
    "ampere",
    "ada",
    "hopper",
    "blackwell",
    "rtx-blackwell",
    "cdna",
)


def bounds(exposed: Exposure, fitted: Mapping[str, float], widening: float = 1.0) -> tuple[float, float]:
    """The interval, as multiples of the predicted step time. Independent causes add in squares."""
    known, of_kernels = fitted["measured_share"], _kernels_spread(exposed, fitted)

    def side(sign: int) -> float:
        deviations = EIGHTY_PERCENT * fitted["slow_skew"] ** (sign / 2)
        terms = [deviations * of_kernels, EIGHTY_PERCENT * exposed.unsettled]
        terms.append(math.log1p(exposed.unexplained_more if sign > 0 else -exposed.unexplained_less))
        for name, wait in exposed.waits.items():
            spread = fitted[f"{name}_spread"] * (known + (1 - known) * wait.doubt)
            reach = math.hypot(deviations * spread, wait.slower if sign > 0 else wait.faster)
            terms.append(math.log(wait.stretch(math.exp(sign * reach))))
        return math.exp(sign * widening * math.hypot(*terms))

    return max(side(-1), exposed.floor), side(1)


def _kernels_spread(exposed: Exposure, fitted: Mapping[str, float]) -> float:
    novel = {name: fitted[f"{name}_spread"] * share for name, share in exposed.novelties.items()}
    if exposed.calibrated:
        novel.pop("new_gpu", None)
    blind = math.hypot(fitted["blind_spread"], *novel.values())
    if exposed.anchored:
        carried = math.hypot(fitted["anchored_spread"], fitted["doubling_spread"] * exposed.doublings)
        return min(carried, blind)  # a distant baseline is no worse than none
    if exposed.calibrated:
        blind = CALIBRATED_SHARE * blind + (1 - CALIBRATED_SHARE) * fitted["anchored_spread"]
    return max(blind, exposed.kernel_spread)


def unvalidated(resolved: Resolved) -> list[str]:
    """What this job has that no measured run in the shipped tables has."""
    scenario, job = resolved.scenario, resolved.job
    sync, training = scenario.sync, scenario.training
    replicated = job.layout.data > 1
    features = {
        f"more than {VALIDATED_GPUS:,} GPUs": job.layout.gpus > VALIDATED_GPUS,
        "a CPU" if job.gpu.is_cpu else job.gpu.name: job.gpu.generation not in VALIDATED_GENERATIONS,
        "asynchronous training": sync.mode != "sync",
        "local SGD": sync.kind == "local-sgd" and replicated,
        f"{sync.compression.kind} compression": sync.compression.kind in ("int8", "topk", "powersgd")
        and replicated,
        "sparse gradients": sync.sparse and replicated,
        "8-bit frozen weights": training.base_weights == "int8",
        f"the optimizer {training.optimizer}": training.optimizer in ("adafactor", "muon"),
    }
    return [feature for feature, present in features.items() if present]
