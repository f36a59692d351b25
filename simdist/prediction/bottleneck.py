"""The one rule for what limits a job."""

from collections.abc import Mapping
from typing import NamedTuple

USUAL_OPTIMIZER_SHARE = 0.1
USEFUL = ("compute", "optimizer")
NO_LOSS = "none"


class CauseNames(NamedTuple):
    """What a part of the step is called."""

    noun: str  # in a sentence
    activity: str  # in a report, whose reader may not know the field
    abbreviation: str  # over a narrow column


CAUSES = {
    "compute": CauseNames("compute", "computing", "compute"),
    "optimizer": CauseNames("the optimizer", "updating the weights", "optim."),
    "host": CauseNames("host overhead", "waiting for the CPU", "host"),
    "input": CauseNames("the input pipeline", "waiting for data", "input"),
    "gradient_sync": CauseNames("gradient sync", "exchanging gradients", "sync"),
    "model_traffic": CauseNames("model-parallel traffic", "exchanging partial results", "traffic"),
    "bubble": CauseNames("the pipeline bubble", "idle in the pipeline", "bubble"),
    "straggler": CauseNames("stragglers", "waiting for the slowest GPU", "straggler"),
    "unexplained": CauseNames("time that the timed runs do not explain", "unexplained", "unexpl."),
}
CAUSE_NAMES = {cause: names.noun for cause, names in CAUSES.items()}


def losses_s(breakdown_s: Mapping[str, float]) -> dict[str, float]:
    """Lost time by cause. Compute is no loss, and the optimizer is one only beyond its usual share."""
    usual_s = {"optimizer": USUAL_OPTIMIZER_SHARE * sum(breakdown_s.values())}
    lost_s = {cause: seconds - usual_s.get(cause, 0.0) for cause, seconds in breakdown_s.items()}
    return {cause: seconds for cause, seconds in lost_s.items() if seconds > 0 and cause != "compute"}


def useful_share(breakdown_s: Mapping[str, float]) -> float:
    """The share of a step in which the GPUs compute, or update the weights."""
    return sum(breakdown_s[cause] for cause in USEFUL) / sum(breakdown_s.values())


def bottleneck(breakdown_s: Mapping[str, float], excused_s: float = 0.0) -> str:
    """The cause that loses most time, or `none` if none is lost. `excused_s` of `straggler` do not count."""
    lost_s = losses_s({**breakdown_s, "straggler": breakdown_s["straggler"] - excused_s})
    return max(lost_s, key=lost_s.__getitem__, default=NO_LOSS)
