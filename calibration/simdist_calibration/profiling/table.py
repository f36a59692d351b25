"""Writes layers in the format of `model.profile`."""

from collections.abc import Mapping, Sequence

from simdist.models.kernel_text import write_kernels
from simdist.models.profile import Timing
from simdist.models.profile_table import GRADIENTS_COLUMN, KERNEL_COLUMNS, MEMORY_COLUMNS
from simdist.readers.profile_text import profile_text


def profile_csv(by_batch: Mapping[int, Sequence[Timing]], labels: Mapping[str, str]) -> str:
    """`labels` are columns that are the same in every row."""
    return profile_text(
        [_row(layer, batch, labels) for batch, layers in by_batch.items() for layer in layers]
    )


def _row(layer: Timing, batch: int, labels: Mapping[str, str]) -> dict[str, object]:
    times = ("forward_s", "backward_s")
    return {
        "name": layer.name,
        "kind": layer.kind,
        "batch": batch,
        **{column: "" if layer.kernels else float(getattr(layer, column)) for column in times},
        **{column: getattr(layer, column) for column in ("param_bytes", "output_bytes", *MEMORY_COLUMNS)},
        GRADIENTS_COLUMN: " ".join(map(str, layer.gradient_bytes or ())),
        **labels,
        **dict(zip(KERNEL_COLUMNS, map(write_kernels, layer.kernels or ()), strict=False)),
    }
