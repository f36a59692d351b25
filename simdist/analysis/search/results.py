"""What a search found."""

from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

from simdist.analysis.search.doubts import Alternatives
from simdist.analysis.search.found import Found
from simdist.analysis.search.ranking import Counts
from simdist.analysis.shown import Shown
from simdist.scenario.errors import LayoutError, Problem

if TYPE_CHECKING:
    import pandas as pd

# Of the published layouts that are predicted to lie closer than this, fewer than four pairs in five really
# come in the predicted order. See `Validation.orderings`; an accuracy test keeps this true.
TOO_CLOSE = 0.10


@dataclass(frozen=True, repr=False)
class Search(Shown):
    """`layouts` is empty if nothing fits, and `reason` then says why."""

    layouts: tuple[Found, ...]  # the best first; each is the best of its family
    rival: Found | None  # the best by servers or by all-reduce, whichever `layouts` has none of
    alternatives: Alternatives  # to what is doubtful about the winner
    written: Found | None  # the scenario's own layout, if it works at this size
    global_batch: int
    global_batch_given: bool
    kept: dict[str, str]  # the keys that were not varied, and why
    counts: Counts
    warnings: tuple[str, ...]  # about the search; the winner's prediction has its own
    reason: str | None

    @property
    def winner(self) -> Found:
        """Raises `ScenarioError` if nothing fits."""
        if self.reason:
            raise LayoutError(Problem("", self.reason))
        return self.layouts[0]

    def behind(self, other: Found) -> float:
        """How much longer its step is than the winner's, as a share of that. Negative if it lost a tie."""
        return other.step_s / self.winner.step_s - 1

    def is_too_close(self, other: Found) -> bool:
        """Whether it may well be faster than the winner in a real run."""
        return (
            not self.is_winner(other) and not other.prediction.is_too_large and self.behind(other) < TOO_CLOSE
        )

    def is_winner(self, other: Found) -> bool:
        """Or the same layout in other words."""
        return other.layout() == self.winner.layout() or (
            other is self.written and abs(self.behind(other)) < 1e-9
        )

    def rows(self) -> dict[str, Found]:
        """Everything to compare, by its place or role. Empty if nothing fits."""
        rows = {str(place): one for place, one in enumerate(self.layouts, 1)}
        for role, one in self._others().items():
            if one and rows and (one is self.written or one not in rows.values()):
                rows[role] = one
        return rows

    def to_rows(self) -> list[dict[str, Any]]:
        names = "step_s", "step_s_low", "step_s_high", "samples_per_s", "mfu", "memory_needed_bytes", "fits"
        return [
            {"place": place, **one.layout()}
            | {name: getattr(one.prediction, name) for name in names}
            | self._standing(one)
            for place, one in self.rows().items()
        ]

    def to_frame(self) -> "pd.DataFrame":
        import pandas as pd  # slow to load

        rows = self.to_rows()
        return pd.DataFrame(rows, columns=list(rows[0]) if rows else ["place"]).set_index("place")

    def to_dict(self) -> dict[str, Any]:
        """As JSON values."""
        return {
            "layouts": list(map(self._as_dict, self.layouts)),
            **{role: one and self._as_dict(one) for role, one in self._others().items()},
            "global_batch": self.global_batch,
            "global_batch_given": self.global_batch_given,
            "kept": self.kept,
            "counts": asdict(self.counts),
            "warnings": list(self.warnings),
            "reason": self.reason,
        }

    def _others(self) -> dict[str, Found | None]:
        return {"rival": self.rival, **self.alternatives._asdict(), "written": self.written}

    def _as_dict(self, one: Found) -> dict[str, Any]:
        return one.to_dict() | (self._standing(one) if self.layouts else {})

    def _standing(self, one: Found) -> dict[str, Any]:
        return {
            "behind": self.behind(one),
            "too_close": self.is_too_close(one),
            "little_spare_memory": one.has_little_spare,
        }
