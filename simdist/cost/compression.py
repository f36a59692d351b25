"""What gradients weigh on the wire, what encoding them costs, and the collectives that they need."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from simdist.models.layer import Parameter
from simdist.scenario.schema import Collective

_INDEX_BYTES = 4
_SCALE_BYTES = 4  # one per quantised tensor

# Bytes of memory traffic per value, to encode and decode it with error feedback. 1bit's are counted from
# DeepSpeed 0.14.4, runtime/comm/nccl.py. The last three are taken to be as far above a fused kernel's.
_CODING_BYTES = {"none": 0, "fp16": 12, "1bit": 172, "int8": 86, "topk": 230, "powersgd": 100}


class Payload(NamedTuple):
    """One worker's encoded gradients, by what can be done with them on the way."""

    summable: float = 0.0
    factors: float = 0.0  # summable too, but only once the first sum is known
    quantised: float = 0.0  # has to be decoded to be summed
    indexed: float = 0.0  # has other positions on every worker


@dataclass(frozen=True)
class Codec:
    """One way to compress gradients. Sizes are one worker's, in bytes."""

    kind: str
    value_bytes: float  # of a gradient as the framework would send it
    ratio: float = 1.0  # top-k's share of values
    rank: int = 1  # PowerSGD's
    sparse_passes: int = 0  # with sparse gradients, the micro-batches whose rows an embedding sends

    def payload(self, tensors: Sequence[Parameter]) -> Payload:
        """What the tensors' gradients weigh together once encoded."""
        return Payload(*map(sum, zip(*map(self._payload, tensors), strict=True)))

    def collectives(self, tensors: Sequence[Parameter], ranks: int) -> list[tuple[Collective, float]]:
        """What gives every rank the sum, with sizes as nccl-tests counts them."""
        payload = self.payload(tensors)
        steps: list[tuple[Collective, float]] = [
            ("all_reduce", payload.summable),
            ("all_reduce", payload.factors),
            ("all_to_all", payload.quantised),
            ("all_gather", payload.quantised),
            ("all_gather", payload.indexed * ranks),
        ]
        return [(op, size_bytes) for op, size_bytes in steps if size_bytes]

    def pushed_bytes(self, tensor: Parameter) -> float:
        """What a worker sends to its servers for this tensor."""
        return sum(self._payload(tensor))

    def pulled_bytes(self, tensor: Parameter) -> float:
        """Servers send back weights, which are not compressed beyond 16 bits."""
        return self.values(tensor) * (min(self.value_bytes, 2) if self.kind == "fp16" else self.value_bytes)

    @property
    def coding_bytes_per_value(self) -> float:
        """The memory traffic of encoding and decoding one gradient."""
        return _CODING_BYTES[self.kind] * (self.kind != "fp16" or self.value_bytes > 2)

    @property
    def decoding_bytes_per_value(self) -> float:
        """On a server, which keeps no errors and so does no more than a cast would."""
        return min(self.coding_bytes_per_value, _CODING_BYTES["fp16"])

    def coding_bytes(self, tensors: Sequence[Parameter]) -> float:
        """The same for all the tensors' gradients."""
        return self.coding_bytes_per_value * sum(map(self.values, tensors))

    def values(self, tensor: Parameter) -> int:
        """How many of the tensor's values a worker has a gradient for."""
        rows = self._sparse_rows(tensor)
        return tensor.size if rows is None else rows * tensor.size // tensor.shape[0]

    def _sparse_rows(self, tensor: Parameter) -> int | None:
        if not self.sparse_passes or tensor.rows_used is None:
            return None
        return min(tensor.rows_used * self.sparse_passes, tensor.shape[0])

    def _payload(self, tensor: Parameter) -> Payload:
        size, rows = tensor.size, tensor.shape[0]
        if (sparse_rows := self._sparse_rows(tensor)) is not None:
            return Payload(indexed=self.pulled_bytes(tensor) + sparse_rows * _INDEX_BYTES)
        match self.kind:
            case "int8":
                return Payload(quantised=size + _SCALE_BYTES)
            case "1bit":
                return Payload(quantised=math.ceil(size / 8) + _SCALE_BYTES)
            case "topk":
                return Payload(indexed=math.ceil(size * self.ratio) * (self.value_bytes + _INDEX_BYTES))
            case "powersgd" if (rows + size // rows) * self.rank < size:
                return Payload(*(side * self.rank * self.value_bytes for side in (rows, size // rows)))
        return Payload(self.pulled_bytes(tensor))
