"""Which layout leads: the simplest of those that tie with the fastest."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from simdist.analysis.search.choice import Choice
from simdist.analysis.search.found import Found, leaves_little

# Published layouts that are predicted to lie closer than this come in either order, nearly by chance.
TIE = 0.02


class _Standing(NamedTuple):
    """In a tie, the lowest leads."""

    has_little_spare: bool
    complexity: tuple[int, ...]
    step_s: float


@dataclass(frozen=True)
class Lead:
    """Among the layouts simulated so far."""

    capacity_bytes: float
    roomy: bool  # only layouts with memory to spare count
    choice: Choice | None = None
    standing: _Standing | None = None
    reach_s: float = math.inf  # the slowest step that ties with the fastest

    def may_yield_to(self, choice: Choice, least_s: float, least_bytes: float) -> bool:
        """Whether a layout with these floors could push the leader out of the tie, or beat it there."""
        at_best = _Standing(leaves_little(least_bytes, self.capacity_bytes), choice.complexity, least_s)
        if least_s > self.reach_s or (self.roomy and at_best.has_little_spare):
            return False
        return not self.standing or least_s * (1 + TIE) < self.standing.step_s or at_best <= self.standing


def lead_among(found: Mapping[Choice, Found], capacity_bytes: float, *, roomy: bool = False) -> Lead:
    def standing(choice: Choice) -> _Standing:
        one = found[choice]
        return _Standing(one.has_little_spare, choice.complexity, float(f"{one.step_s:.8e}"))

    steps_s = {choice: one.step_s for choice, one in found.items() if not (roomy and one.has_little_spare)}
    if not steps_s:
        return Lead(capacity_bytes, roomy)
    reach_s = min(steps_s.values()) * (1 + TIE)
    tied = (choice for choice, step_s in steps_s.items() if step_s <= reach_s)
    leader = min(tied, key=lambda choice: (standing(choice), -found[choice].spare_bytes, str(choice)))
    return Lead(capacity_bytes, roomy, leader, standing(leader), reach_s)
