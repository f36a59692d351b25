"""A captured step as a model: its layers are the stretches of work between the points where streams meet."""

import shlex
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, cast

from simdist.errors import Problem, ScenarioError
from simdist.files.fingerprints import until_changed
from simdist.models.capture_file import KEY, PHASES, CapturedOperator, CaptureFile, Phase, read_capture_file
from simdist.models.footprint import NOTHING, Change, Footprint, Part
from simdist.models.kernels import Typed
from simdist.models.layer import Feature, Layer, LayerConfig, LayerMemory, TrainingDefaults
from simdist.scenario.schema import Precision

_WHEN: dict[Phase, str] = {
    "forward": "the forward pass",
    "recompute": "a recomputed layer",
    "backward": "the backward pass",
    "update": "the optimizer step",
}


class Segment(NamedTuple):
    """Operators that run back to back. The layer is named after its phase."""

    layer: Layer
    start: int  # the operators before it
    waits: tuple[int, ...]  # for these transfers, first
    drains: bool  # the host has waited for the GPU, and so cannot be ahead


@dataclass
class _Open:
    """A segment while it is read."""

    phase: Phase
    start: int
    runs: int = 0
    waits: list[int] = field(default_factory=list)
    drains: bool = False
    kernels: list[Typed] = field(default_factory=list)
    changes: list[Change] = field(default_factory=list)

    def closed(self) -> Segment:
        footprint = Footprint.of(self.changes, _WHEN[self.phase])
        if footprint.peak.get("logits") and self.phase != "update":
            footprint.when = "the loss"
        layer = Layer(
            self.phase, tuple(self.kernels), (), (), 0.0, LayerMemory(footprint, NOTHING, NOTHING, NOTHING)
        )
        return Segment(layer, self.start, tuple(self.waits), self.drains)


@dataclass(frozen=True, eq=False)
class Capture:
    """What rank 0 of a script did in one step."""

    file: CaptureFile
    measured_s: Mapping[str, float] = field(default_factory=dict)  # by the digest of each timed operator

    @property
    def training_defaults(self) -> TrainingDefaults:
        return TrainingDefaults(self.file.micro_batch, self.file.optimizer, seq_len=self.file.seq_len)

    @property
    def features(self) -> frozenset[Feature]:
        return frozenset({"tensor"} if self.file.lockstep > 1 else ())

    @cached_property
    def precision(self) -> Precision:
        """That of most of its arithmetic."""
        flops: dict[Precision, float] = defaultdict(float)
        for operator, count in self.file.runs():
            flops[operator.precision] += count * sum(kernel.flops for kernel in operator.kernels)
        return max(flops, key=lambda precision: flops[precision])

    @cached_property
    def segments(self) -> tuple[Segment, ...]:
        """A new one begins with each phase, each wait, and wherever a transfer may start."""
        kernels = [self._kernels(one) for one in self.file.operators]
        releases = {transfer.after_operators for transfer in self.file.transfers}
        segments, runs = [_Open("forward", 0)], 0
        for kind, number in self.file.events:
            last = segments[-1]
            is_break = kind in PHASES or kind in ("wait", "sync") or (kind == "run" and runs in releases)
            if is_break and last.runs:
                segments.append(last := _Open(last.phase, runs))
            if kind == "run":
                last.kernels += kernels[number]
                last.runs, runs = last.runs + 1, runs + 1
            elif kind == "wait":
                last.waits.append(number)
            elif kind == "sync":
                last.drains = True
            elif kind in PHASES:
                last.phase = kind
            else:
                last.changes.append((cast("Part", kind), number))
        return tuple(one.closed() for one in segments)

    def _kernels(self, one: CapturedOperator) -> list[Typed]:
        """An operator's kernels share its measured time, which leaves no doubt."""
        seconds = self.measured_s.get(one.digest) if self.measured_s and one.kernels else None
        doubt, each_s = ("", seconds / len(one.kernels)) if seconds else (one.doubt, None)
        return [Typed(kernel, one.precision, one.channels_last, doubt, each_s) for kernel in one.kernels]

    def parameters(self, config: LayerConfig) -> int:
        """Of all the modules that the step calls, with any adapters."""
        return self.file.parameters

    def sample_bytes(self, config: LayerConfig) -> float:
        """Nothing, since the step has its own copies to the GPU."""
        return 0.0

    def layers(self, config: LayerConfig) -> tuple[Layer, ...]:
        """The whole step, as forward passes."""
        return tuple(segment.layer for segment in self.segments)

    def command(self, gpus: int, gpus_per_node: int, gpu: str) -> str:
        """The line that captures the script again, on so many GPUs."""
        options = f"--gpus {gpus} --gpu {shlex.quote(gpu)} -o NEW.yaml"
        options += f" --gpus-per-node {gpus_per_node}" * (gpus_per_node != min(gpus, self.file.gpus_per_node))
        return f"simdist capture {options} -- {shlex.join(self.file.command)}"


@until_changed
def read_capture(path: Path) -> Capture:
    """For `model.capture`. Raises `ScenarioError` for a faulty file."""
    try:
        return Capture(read_capture_file(path))
    except ScenarioError as error:
        raise ScenarioError(*(Problem(KEY, str(one)) for one in error.problems)) from None
