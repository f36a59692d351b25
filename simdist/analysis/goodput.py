"""What checkpoints, failures and restarts add to a run.

Failures come at random at a steady rate, also during checkpoints and restarts. Each loses the work since the
last finished checkpoint. The expected time is then exact (Daly, 2006), however frequent they are.
"""

import math
from dataclasses import dataclass

_MOST_EXPONENT = 100.0  # far past any run that ends, and short of overflow


@dataclass(frozen=True)
class Interruptions:
    checkpoint_s: float
    restart_s: float
    failures_per_s: float  # of the whole job

    def total_s(self, work_s: float, interval_s: float) -> float:
        """The expected time for `work_s` of training, saved after each `interval_s` of it and at the end."""
        whole, rest_s = _stretches(work_s, interval_s)
        return whole * self._stretch_s(interval_s) + self._stretch_s(rest_s)

    def lost_s(self, work_s: float, interval_s: float) -> dict[str, float]:
        """That time less the work, by cause. `redone` includes checkpoints that a failure cut short."""
        total_s = self.total_s(work_s, interval_s)
        checkpoints_s = (_stretches(work_s, interval_s)[0] + 1) * self.checkpoint_s
        restarts_s = -total_s * math.expm1(-self.failures_per_s * self.restart_s)
        redone_s = max(total_s - work_s - checkpoints_s - restarts_s, 0.0) if self.failures_per_s else 0.0
        return {"checkpoints": checkpoints_s, "redone": redone_s, "restarts": restarts_s}

    def best_interval_s(self) -> float:
        """For a long run. Young's square root of 2 × checkpoint ÷ rate is its limit for rare failures."""
        from scipy.special import lambertw  # slow to load

        if not self.failures_per_s:
            return math.inf
        risk = self.failures_per_s * self.checkpoint_s
        # Lambert's W loses its digits at its branch point, where Young's formula has them all.
        share = math.sqrt(2 * risk) if risk < 1e-12 else 1 + float(lambertw(-math.exp(-1 - risk)).real)
        return share / self.failures_per_s

    def _stretch_s(self, work_s: float) -> float:
        """The expected time until `work_s` and its checkpoint pass with no failure."""
        rate, needed_s = self.failures_per_s, work_s + self.checkpoint_s
        if not rate:
            return needed_s
        restarting, working = (min(rate * seconds, _MOST_EXPONENT) for seconds in (self.restart_s, needed_s))
        return math.exp(restarting) * math.expm1(working) / rate


def _stretches(work_s: float, interval_s: float) -> tuple[int, float]:
    """The whole intervals before the last stretch, and the work in that."""
    whole = max(math.ceil(round(work_s / interval_s, 6)) - 1, 0)
    return whole, work_s - whole * interval_s
