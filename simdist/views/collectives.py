"""A collective's times, laid out as nccl-tests prints them."""

from collections.abc import Mapping, Sequence

from rich.console import RenderableType

from simdist.analysis.collectives import CollectiveTiming
from simdist.scenario.words import format_duration, format_number, format_size
from simdist.views.prediction import small_print
from simdist.views.terminal import Figures, text

_HEADERS = ("size", "time", "algbw (GB/s)", "busbw (GB/s)", "algorithm")


def collective_view(
    title: str, timings: Sequence[CollectiveTiming], assumed: Mapping[str, str], warnings: Sequence[str]
) -> list[RenderableType | None]:
    return [text(title, "bold"), Figures(_HEADERS, map(_row, timings)), small_print(assumed, warnings)]


def _row(timing: CollectiveTiming) -> list[str]:
    return [
        format_size(timing.size_bytes, binary=timing.size_bytes % 1000 != 0),
        format_duration(timing.seconds),
        format_number(timing.algorithm_bytes_per_s / 1e9),
        format_number(timing.bus_bytes_per_s / 1e9),
        timing.algorithm,
    ]
