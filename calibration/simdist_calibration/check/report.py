"""What `simdist calibrate check` prints."""

from collections.abc import Callable, Sequence
from statistics import mean

from rich.console import RenderableType

from simdist.scenario.words import format_duration
from simdist.views.prediction import memory, small_print
from simdist.views.terminal import Figures, text
from simdist_calibration.check.comparison import Comparison


def check_view(
    title: str, comparisons: Sequence[Comparison], warnings: Sequence[str]
) -> list[RenderableType | None]:
    tables = [
        _table("step", comparisons, "step_s", format_duration),
        _table("peak memory", comparisons, "memory_bytes", memory),
    ]
    return [text(title, "bold"), *tables, small_print({}, warnings)]


def _table(
    heading: str, comparisons: Sequence[Comparison], quantity: str, show: Callable[[float], str]
) -> Figures | None:
    rows, misses = [], []
    for one in comparisons:
        measured, *predicted = (
            getattr(x, quantity) for x in (one.measured, one.from_profile, one.from_kernels)
        )
        errors = [value / measured - 1 for value in predicted]
        pairs = ((show(value), f"{error:+.1%}") for value, error in zip(predicted, errors, strict=True))
        rows.append(
            [f"{one.model}, {one.strategy}", show(measured), *(cell for pair in pairs for cell in pair)]
        )
        misses.append(errors)
    if not rows:
        return None
    by_profile, by_kernels = (f"{mean(map(abs, column)):.1%}" for column in zip(*misses, strict=True))
    rows.append(["mean error", "", "", by_profile, "", by_kernels])
    return Figures([heading, "measured", "from a profile", "error", "from kernels", "error"], rows, labels=1)
