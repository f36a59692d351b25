"""What one candidate comes to: an option for each way of paying for it, or the reason why it is none."""

from dataclasses import dataclass
from typing import Any, Literal

from simdist.analysis.predict import Prediction
from simdist.analysis.verdict import count_gpus
from simdist.analysis.whole_run import Figure, WholeRun, columns
from simdist.scenario.schema import Scenario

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
    layout: str
    cost: Figure
    run: WholeRun
    prediction: Prediction
    scenario: Scenario  # as it was tried, without its defaults filled in
    searched: frozenset[str]  # the keys that the search chose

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

    def to_row(self) -> dict[str, Any]:
        return {
            "machine": self.machine,
            "network": self.network,
            "gpus": self.gpus,
            "tenure": self.tenure,
            **columns("days", self.days),
            **columns("cost", self.cost),
            "currency": self.run.currency,
            "purchase": self.purchase,
            "gpu_hours": self.run.gpu_hours.expected,
            "goodput": self.run.goodput,
            "global_batch": self.run.global_batch,
            "step_s": self.prediction.step_s,
            "mfu": self.prediction.mfu,
            "layout": self.layout,
        }


@dataclass(frozen=True)
class Rejected(_Tried):
    gpus: int
    reason: str

    def to_row(self) -> dict[str, Any]:
        return {"machine": self.machine, "network": self.network, "gpus": self.gpus, "skipped": self.reason}
