"""What a search found."""

import io
import sys
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from ruamel.yaml import YAML

from simdist.analysis.predict import Prediction
from simdist.analysis.search.launching import Launch, launch_of
from simdist.analysis.shown import Shown
from simdist.scenario.errors import LayoutError, Problem
from simdist.scenario.schema import Scenario
from simdist.scenario.versions import SCENARIO

if TYPE_CHECKING:
    import pandas as pd

# Of the published layouts that are predicted to lie closer than this, fewer than four pairs in five really
# come in the predicted order. See `Validation.orderings`; an accuracy test keeps this true.
TOO_CLOSE = 0.10
LITTLE_SPARE = 0.10  # of a GPU's memory: about four times the median error of predicted memory


@dataclass(frozen=True)
class Counts:
    """The last four add up to the first."""

    considered: int
    too_big: int
    too_slow: int  # their floors lie above what was found
    refused: int
    simulated: int


@dataclass(frozen=True)
class Found:
    """One layout, simulated."""

    keys: dict[str, Any]  # dotted; laid over the searched scenario, they make `scenario`. None unsets a key
    scenario: Scenario
    prediction: Prediction

    @property
    def spare_bytes(self) -> int:
        return self.prediction.memory_capacity_bytes - self.prediction.memory_needed_bytes

    @property
    def has_little_spare(self) -> bool:
        return self.spare_bytes < LITTLE_SPARE * self.prediction.memory_capacity_bytes

    @cached_property
    def launch(self) -> Launch:
        return launch_of(self.scenario)

    def layout(self) -> dict[str, Any]:
        """As it resolves."""
        scenario = self.prediction.scenario
        parallel, training, sync = scenario.parallel, scenario.training, scenario.sync
        return {
            "framework": scenario.software.framework,
            **parallel.model_dump(include={"tensor", "context", "pipeline", "expert"}),
            "data": self.prediction.gpus // (parallel.tensor * parallel.context * parallel.pipeline),
            **parallel.model_dump(include={"schedule", "virtual_stages", "sequence"}),
            **training.model_dump(include={"micro_batch", "accumulation", "recompute"}),
            **sync.model_dump(include={"kind", "sharding", "shard_group", "servers"}),
        }

    def to_yaml(self) -> str:
        """A scenario file that gives this prediction. Paths are absolute."""
        written = self.scenario.model_dump(mode="json", exclude_unset=True, exclude={"compare", "plan"})
        yaml, text = YAML(typ="safe", pure=True), io.StringIO()
        yaml.sort_base_mapping_type_on_output, yaml.width = False, sys.maxsize  # type: ignore[assignment]
        yaml.dump(SCENARIO.stamp | written, text)
        return text.getvalue()


@dataclass(frozen=True, repr=False)
class Search(Shown):
    """`layouts` is empty if nothing fits, and `reason` then says why."""

    layouts: tuple[Found, ...]  # fastest first; each is the best with its degrees and way of synchronising
    rival: Found | None  # the best by servers or by all-reduce, whichever `layouts` has none of
    roomy: Found | None  # the fastest with memory to spare, if none of `layouts` has much
    written: Found | None  # the scenario's own layout, if it works at this size
    global_batch: int
    global_batch_given: bool
    kept: dict[str, str]  # the keys that were not varied, and why
    counts: Counts
    reason: str | None

    @property
    def winner(self) -> Found:
        """Raises `ScenarioError` if nothing fits."""
        if self.reason:
            raise LayoutError(Problem("", self.reason))
        return self.layouts[0]

    def behind(self, other: Found) -> float:
        """How much longer its step is than the winner's, as a share of that."""
        return other.prediction.step_s / self.winner.prediction.step_s - 1

    def is_too_close(self, other: Found) -> bool:
        """Whether it may well be faster than the winner in a real run."""
        return not self.is_winner(other) and other.prediction.fits and self.behind(other) < TOO_CLOSE

    def is_winner(self, other: Found) -> bool:
        """Or the same layout in other words."""
        return other.layout() == self.winner.layout() or (
            other is self.written and abs(self.behind(other)) < 1e-9
        )

    def rows(self) -> dict[str, Found]:
        """Everything to compare, by its place or role. Empty if nothing fits."""
        rows = {str(place): one for place, one in enumerate(self.layouts, 1)}
        others = {"rival": self.rival, "roomy": self.roomy, "written": self.written}
        return rows | {role: one for role, one in others.items() if one and rows}

    def to_frame(self) -> "pd.DataFrame":
        import pandas as pd  # slow to load

        names = "step_s", "step_s_low", "step_s_high", "samples_per_s", "mfu", "memory_needed_bytes", "fits"
        rows = [
            one.layout() | {name: getattr(one.prediction, name) for name in names} | self._standing(one)
            for one in self.rows().values()
        ]
        return pd.DataFrame(rows, index=pd.Index(list(self.rows()), name="place"))

    def to_dict(self) -> dict[str, Any]:
        """As JSON values."""
        return {
            "layouts": list(map(self._as_dict, self.layouts)),
            "rival": self.rival and self._as_dict(self.rival),
            "roomy": self.roomy and self._as_dict(self.roomy),
            "written": self.written and self._as_dict(self.written),
            "global_batch": self.global_batch,
            "global_batch_given": self.global_batch_given,
            "kept": self.kept,
            "counts": asdict(self.counts),
            "reason": self.reason,
        }

    def _as_dict(self, one: Found) -> dict[str, Any]:
        launch = asdict(one.launch) | {"arguments": list(one.launch.arguments)}
        standing = self._standing(one) if self.layouts else {}
        return {
            "layout": one.layout(),
            "keys": one.keys,
            **standing,
            "launch": launch,
            "prediction": one.prediction.to_dict(),
        }

    def _standing(self, one: Found) -> dict[str, Any]:
        return {
            "behind": self.behind(one),
            "too_close_to_call": self.is_too_close(one),
            "little_spare_memory": one.has_little_spare,
        }
