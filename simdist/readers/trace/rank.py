"""One rank's run, as far as its trace shows it."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from simdist.hardware.gpus import identify_gpu
from simdist.readers.trace.events import Tensor, Trace
from simdist.readers.trace.layers import TracedLayer, find_layers
from simdist.readers.trace.split import Pace
from simdist.readers.trace.steps import Step
from simdist.readers.trace.training import Message, first_input, messages_of


@dataclass(frozen=True)
class Rank:
    trace: Trace
    pace: Pace
    given: Mapping[str, Any]

    @property
    def step(self) -> Step:
        return self.pace.typical

    @cached_property
    def on_cpu(self) -> bool:
        """Autograd gives a GPU's backward pass a thread of its own, which shows even if kernels do not."""
        threads = {span.thread for span in self.step.host[:1]} | {
            nodes[0].thread for nodes in self.step.passes
        }
        return not self.trace.device and bool(self.step.passes) and len(threads) == 1

    @property
    def shows_work(self) -> bool:
        """Whether the step can be split: its work was recorded, and forward can be told from backward."""
        return bool(self.step.passes) and (self.on_cpu or bool(self.trace.device))

    @property
    def device_name(self) -> str | None:
        return "cpu" if self.on_cpu else str(self._device.get("name") or "") or None

    @property
    def gpu(self) -> str | None:
        """The built-in name."""
        if self.on_cpu or not self.device_name:
            return self.device_name
        figures = _count(self._device.get("totalGlobalMem")), _count(self._device.get("numSms"))
        return identify_gpu(self.device_name, *figures)

    @property
    def number(self) -> int | None:
        return _count(self._distributed.get("rank"))

    @property
    def world_size(self) -> int | None:
        """None for a job that communicates, in a trace too old to say among how many."""
        return _count(self._distributed.get("world_size")) or (None if self.messages else 1)

    @cached_property
    def batch(self) -> int | None:
        """Samples in one pass."""
        first = first_input(self.step)
        return first.shape[0] if first else self.given.get("training.micro_batch")

    @cached_property
    def layers(self) -> list[TracedLayer]:
        return find_layers(self.step) if self.shows_work else []

    @cached_property
    def messages(self) -> list[Message]:
        return messages_of(self.step)

    @property
    def model_traffic(self) -> list[str]:
        """The collectives that plain data parallelism would not have."""
        other = {one.collective for one in self.messages if not one.of_gradients and not one.is_small}
        return sorted(other - {"broadcast"})

    @property
    def buckets(self) -> list[Tensor]:
        """The all-reduces of gradients whose sizes were recorded."""
        return [one.tensor for one in self.messages if one.of_gradients and one.tensor and not one.is_small]

    @property
    def gradients(self) -> list[Tensor]:
        return [tensor for layer in self.layers for tensor in layer.gradients]

    @property
    def passes_are_alike(self) -> bool:
        return len({len(nodes) for nodes in self.step.passes}) == 1

    @property
    def _device(self) -> dict[str, Any]:
        listed = self.trace.header.get("deviceProperties")
        devices = [one for one in listed if isinstance(one, dict)] if isinstance(listed, list) else []
        used = str(self.trace.device[0].args.get("device")) if self.trace.device else None
        return next((one for one in devices if str(one.get("id")) == used), devices[0] if devices else {})

    @property
    def _distributed(self) -> dict[str, Any]:
        block = self.trace.header.get("distributedInfo")
        return block if isinstance(block, dict) else {}


def _count(value: object) -> int | None:
    return value if type(value) is int and 0 <= value < 2**53 else None
