"""The one resource that holds a job back."""

from dataclasses import replace

from simdist.analysis.explaining.parts import OWN_WORK, UNEVENNESS, Part
from simdist.analysis.predict import USUAL_OPTIMIZER_SHARE

HEALTHY_LOSS = 0.1  # of the step, beyond what any job spends

_ANY_JOB_SPENDS = {OWN_WORK["compute"]: 1.0, OWN_WORK["optimizer"]: USUAL_OPTIMIZER_SHARE, UNEVENNESS: 0.15}


def limit_among(parts: list[Part], step_s: float) -> Part:
    """The largest loss, with all the time that its resource takes. If little is lost, the GPUs' compute."""
    seconds = {
        part.resource: sum(one.seconds for one in parts if one.resource == part.resource) for part in parts
    }
    lost_s = {
        name: max(own_s - _ANY_JOB_SPENDS.get(name, 0.0) * step_s, 0.0) for name, own_s in seconds.items()
    }
    if sum(lost_s.values()) > HEALTHY_LOSS * step_s:
        worst = max(parts, key=lambda part: lost_s[part.resource])
        return replace(worst, seconds=seconds[worst.resource])
    working_s = sum(seconds.get(OWN_WORK[cause], 0.0) for cause in ("compute", "optimizer"))
    return Part("compute", "the GPUs", working_s, working_s / step_s)
