"""What one candidate comes to: an option for each way of paying for it, or the reason why it is none."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from simdist.analysis.predict import Prediction
from simdist.analysis.search.doubts import Alternatives
from simdist.analysis.search.found import Found, layout_in_words
from simdist.analysis.search.launching import Launch
from simdist.analysis.whole_run import Figure, WholeRun, columns
from simdist.scenario.schema import Scenario
from simdist.scenario.words import count_gpus

Tenure = Literal["rented", "owned"]


@dataclass(frozen=True, eq=False)
class _Tried:
    machine: str
    network: str | None

    @property
    def hardware(self) -> str:
        return f"{self.machine} with {self.network}" if self.network else self.machine


@dataclass(frozen=True, eq=False)
class Option(_Tried):
    """One machine, network and size, in a layout that fits in memory, rented or owned."""

    tenure: Tenure
    found: Found
    searched: frozenset[str]  # the keys that the search chose
    alternatives: Alternatives  # layouts to fall back on
    warnings: tuple[str, ...]  # of the search

    @property
    def prediction(self) -> Prediction:
        return self.found.prediction

    @property
    def scenario(self) -> Scenario:
        """As it was tried, without its defaults filled in."""
        return self.found.scenario

    @property
    def layout(self) -> str:
        return layout_in_words(self.prediction.scenario)

    @property
    def run(self) -> WholeRun:
        assert self.prediction.run
        return self.prediction.run

    @property
    def cost(self) -> Figure:
        cost = self.run.rented if self.tenure == "rented" else self.run.owned
        assert cost
        return cost

    @property
    def outlay(self) -> Figure:
        """The money that is spent by the run's end: the rent, or the whole purchase and the electricity."""
        if self.tenure == "rented":
            return self.cost
        owned = self.run.ownership
        assert owned
        return Figure(*(owned.purchase + hours * owned.electricity_per_hour for hours in self.run.hours))

    @property
    def with_room(self) -> "Option | None":
        """Itself if it has memory to spare, or else the same cluster in a layout that has."""
        return self.laid_out(self.alternatives.roomy) if self.found.has_little_spare else self

    def laid_out(self, found: Found | None) -> "Option | None":
        return replace(self, found=found, alternatives=Alternatives()) if found else None

    @property
    def gpus(self) -> int:
        return self.prediction.gpus

    @property
    def days(self) -> Figure:
        return self.run.days

    @property
    def purchase(self) -> float | None:
        """What is paid up front. `cost` holds only this run's part of it."""
        return self.run.ownership.purchase if self.tenure == "owned" and self.run.ownership else None

    @property
    def label(self) -> str:
        """`H100 with RoCE (512 GPUs, rented)`."""
        return f"{self.hardware} ({count_gpus(self.gpus)}, {self.tenure})"

    @property
    def launch(self) -> Launch:
        return self.found.launch

    def to_yaml(self) -> str:
        return self.found.to_yaml()

    def save(self, out: str | os.PathLike[str], *, force: bool = False) -> Path:
        return self.found.save(out, force=force)

    def to_row(self) -> dict[str, Any]:
        roomy = self.laid_out(self.alternatives.roomy)
        return {
            "machine": self.machine,
            "network": self.network,
            "gpus": self.gpus,
            "tenure": self.tenure,
            **columns("days", self.days),
            **columns("cost", self.cost),
            "currency": self.run.currency,
            "purchase": self.purchase,
            **columns("outlay", self.outlay),
            "gpu_hours": self.run.gpu_hours.expected,
            "goodput": self.run.goodput,
            "global_batch": self.run.global_batch,
            "step_s": self.prediction.step_s,
            "mfu": self.prediction.mfu,
            "layout_summary": self.layout,
            "spare_memory_bytes": self.found.spare_bytes,
            "little_spare_memory": self.found.has_little_spare,
            "roomy_days": roomy and roomy.days.expected,
            "roomy_cost": roomy and roomy.cost.expected,
        }


@dataclass(frozen=True)
class Rejected(_Tried):
    gpus: int
    reason: str
    key: str  # of the scenario, which stood in the way

    def to_row(self) -> dict[str, Any]:
        return {"machine": self.machine, "network": self.network, "gpus": self.gpus, "skipped": self.reason}
