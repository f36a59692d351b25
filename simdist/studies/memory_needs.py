"""What a job needs of a GPU's memory and of its host's. Either alone can keep it from fitting."""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

from simdist.formatting import format_size
from simdist.prediction.predict import Prediction

LITTLE_SPARE = 0.10  # of a GPU's memory: about four times the median error of predicted memory


class MemoryNeed(NamedTuple):
    """Of the fullest GPU, or of the fullest host."""

    holder: str  # `GPU` or `host`
    needed_bytes: int
    capacity_bytes: int | None  # a host's may not be known

    @property
    def excess_bytes(self) -> int:
        """0 unless it is known not to fit."""
        return max(self.needed_bytes - self.capacity_bytes, 0) if self.capacity_bytes else 0

    @property
    def is_narrow(self) -> bool:
        """Whether a small error in the need would change whether it fits."""
        return (
            self.capacity_bytes is not None
            and abs(self.needed_bytes / self.capacity_bytes - 1) < LITTLE_SPARE
        )

    @property
    def amount(self) -> str:
        """`12 GiB of 16 GiB`, or without a capacity, `12 GiB`."""
        sizes = filter(None, (self.needed_bytes, self.capacity_bytes))
        return " of ".join(format_size(size_bytes, binary=True) for size_bytes in sizes)


def memory_needs(result: Prediction | Mapping[str, Any]) -> list[MemoryNeed]:
    """Of a prediction, or of its row in a curve or a sweep: the GPU's, and the host's if it offloads."""
    row = vars(result) if isinstance(result, Prediction) else result
    gpu = MemoryNeed("GPU", row["memory_needed_bytes"], row["memory_capacity_bytes"])
    host = MemoryNeed("host", row["host_memory_bytes"], row["host_capacity_bytes"])
    return [gpu, host] if host.needed_bytes else [gpu]


def unmet_needs(result: Prediction | Mapping[str, Any]) -> list[MemoryNeed]:
    """Those that keep the job from fitting."""
    return [need for need in memory_needs(result) if need.excess_bytes]


def narrow_needs(prediction: Prediction) -> list[MemoryNeed]:
    """Those in which a small error would change whether the job fits."""
    if unmet := unmet_needs(prediction):
        return unmet if all(need.is_narrow for need in unmet) else []
    return [need for need in memory_needs(prediction) if need.is_narrow and prediction.fits]


def memory_named(needs: list[MemoryNeed], joiner: str = "and") -> str:
    """`GPU memory`, `host memory`, or `GPU and host memory`."""
    return f" {joiner} ".join(sorted({need.holder for need in needs})) + " memory"


def shortfall_in_words(prediction: Prediction) -> str:
    """`a GPU needs 20 GiB, and has 16 GiB`, and likewise for a host, if that is what overflows."""
    size = partial(format_size, binary=True)
    return "; ".join(
        f"a {holder} needs {size(needed)}, and has {size(capacity or 0)}"
        for holder, needed, capacity in unmet_needs(prediction)
    )
