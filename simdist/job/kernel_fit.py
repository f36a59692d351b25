"""How well a calibration's kernel model follows the timings that it was fitted to."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

from simdist.scenario.calibration import Compute
from simdist.scenario.schema import Precision

NOISY_SPREAD = 0.1  # a timing that spreads more than this deserves a warning
NOISY_SHARE = 0.2  # of the timings; a few are always disturbed
POOR_FIT = 0.1
QUARTILE = 0.6745  # of a normal distribution, in standard deviations


@dataclass(frozen=True)
class KernelFit:
    errors: Sequence[float]  # without their signs
    spreads: Sequence[float]

    @classmethod
    def of(cls, compute: Compute | None, precision: Precision | None) -> "KernelFit":
        is_fitted = compute and precision in compute.constants
        timings = (
            [one for one in compute.timings if one.precision == precision] if compute and is_fitted else []
        )
        errors = [abs(one.error) for one in timings if one.error is not None]
        return cls(errors, [one.spread for one in timings])

    @property
    def faults(self) -> list[str]:
        found = []
        if self.errors and median(self.errors) > POOR_FIT:
            found.append(
                f"its kernel model misses its own timings by {median(self.errors):.0%} at the median"
            )
        noisy = sum(spread > NOISY_SPREAD for spread in self.spreads)
        if noisy > NOISY_SHARE * len(self.spreads):
            found.append(f"{noisy} of {len(self.spreads)} timings vary by more than {NOISY_SPREAD:.0%}")
        return found

    @property
    def least_spread(self) -> float:
        """Of compute time, as a log ratio. Small errors cancel over a step, but a faulty fit's may not."""
        if not self.faults:
            return 0.0
        misfit, noise = median(self.errors or [0.0]), median(self.spreads) / 2
        return math.hypot(math.log1p(misfit), math.log1p(noise)) / QUARTILE
