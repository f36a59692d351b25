"""What a reader finds in a file."""

from dataclasses import dataclass, field
from typing import Any

from simdist.scenario.calibration import Calibration


@dataclass(frozen=True)
class Run:
    """A timed training run: either rate or both, and the dotted keys that the file reveals of it."""

    step_s: float | None = None
    samples_per_s: float | None = None  # of the whole job
    gpus: int | None = None
    settings: dict[str, Any] = field(default_factory=dict)  # None unsets a key
    nodes: int | None = None  # that its GPUs were spread over


@dataclass(frozen=True)
class Found:
    kind: str
    summary: tuple[str, ...]  # sentences
    facts: dict[str, Any]  # JSON values, printed beside the kind
    settings: dict[str, Any] = field(default_factory=dict)  # dotted keys, as a person would write them
    runs: tuple[Run, ...] = ()  # become baselines
    calibration: Calibration | None = None  # becomes a file of `cluster.calibration`
    profile: str | None = None  # the text of a CSV for `model.profile`
    warnings: tuple[str, ...] = ()
    on_sockets: bool = False  # NCCL says that it used TCP between nodes
