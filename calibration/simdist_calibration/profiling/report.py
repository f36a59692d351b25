"""What `simdist calibrate model` prints."""

from rich.console import RenderableType

from simdist.models.profile import Timing
from simdist.scenario.words import format_duration, format_number
from simdist.views.prediction import memory, small_print
from simdist.views.terminal import Figures, text
from simdist_calibration.profiling.batches import Profiling
from simdist_calibration.profiling.times import Timed

_TIME_HEADERS = "forward", "backward", "sum of layers", "whole pass", "difference"


def profile_view(title: str, profiling: Profiling) -> list[RenderableType | None]:
    headers = ["batch", "layers", "activations", *(_TIME_HEADERS if profiling.timed else ["GFLOP"])]
    rows = [
        [
            str(batch),
            str(len(layers)),
            memory(sum(layer.saved_bytes or 0 for layer in layers)),
            *(_times(profiling.timed[batch]) if profiling.timed else _gigaflops(layers)),
        ]
        for batch, layers in profiling.layers.items()
    ]
    return [
        text(title, "bold"),
        Figures(headers, rows) if rows else None,
        small_print({}, profiling.warnings),
    ]


def _times(timed: Timed) -> list[str]:
    forward_s = sum(layer.forward_s for layer in timed.layers)
    seconds = forward_s, timed.layers_s - forward_s, timed.layers_s, timed.pass_s
    return [*map(format_duration, seconds), f"{timed.layers_s / timed.pass_s - 1:+.1%}"]


def _gigaflops(layers: list[Timing]) -> list[str]:
    kernels = (kernel for layer in layers for one_way in layer.kernels or () for kernel in one_way)
    return [format_number(sum(kernel.flops for kernel in kernels) / 1e9)]
