"""The one rule for what limits a job."""

from collections.abc import Mapping

USUAL_OPTIMIZER_SHARE = 0.1
USEFUL = ("compute", "optimizer")
NO_LOSS = "none"

CAUSE_NAMES = {
    "compute": "compute",
    "optimizer": "the optimizer",
    "host": "host overhead",
    "input": "the input pipeline",
    "gradient_sync": "gradient sync",
    "model_traffic": "model-parallel traffic",
    "bubble": "the pipeline bubble",
    "straggler": "stragglers",
    "unexplained": "time that the timed runs do not explain",
}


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
