"""`simdist list`."""

import re
from collections.abc import Callable
from typing import Annotated

import typer
from rich.console import Group, RenderableType

from simdist.errors import refusal, suggest
from simdist.formatting import format_count, format_number, format_rate
from simdist.hardware.gpus import Gpu, find_gpu, gpu_names
from simdist.hardware.presets import PRESETS
from simdist.models.catalog import describe_models
from simdist.models.hub_models import hub_models
from simdist.scenario.loading import load
from simdist.scenario.settings import examples
from simdist.views.prediction import memory
from simdist.views.terminal import Figures, labelled, show, text

_BEFORE_SIZE = re.compile(r"(?<=-)(?=[\d.x]+b\b)", re.IGNORECASE)


def _models() -> RenderableType:
    rows = [[model["name"], model["input"], format_count(model["parameters"])] for model in describe_models()]
    heading = text(
        "\nHub ids that need no network, with their variants and mirrors; any other is fetched", "bold"
    )
    return Group(
        Figures(["model", "input", "parameters"], rows, labels=2), heading, labelled(_hub_rows(), style="")
    )


def _hub_rows() -> list[tuple[str, str]]:
    """Each owner's series with their sizes, as `Qwen3-{4B,8B}`. Mere variants are left out."""
    names = {model.stem: model.id for model in reversed(hub_models())}
    owners: dict[str, dict[str, list[str]]] = {}
    for model in hub_models():
        if names[model.stem] == model.id:
            owner, name = model.id.split("/")
            series, *size = _BEFORE_SIZE.split(name, maxsplit=1)
            owners.setdefault(f"{owner}/", {}).setdefault(series, []).extend(size)
    return [
        (
            owner,
            " ".join(
                f"{name}{{{','.join(ends)}}}" if ends[1:] else name + "".join(ends)
                for name, ends in series.items()
            ),
        )
        for owner, series in owners.items()
    ]


def _gpus() -> RenderableType:
    headers = ["GPU", "usual link", "memory", "bandwidth", "fp32 TFLOP/s", "fp16 TFLOP/s"]
    return Figures(headers, [_gpu_row(find_gpu(name)) for name in gpu_names()], labels=2)


def _gpu_row(gpu: Gpu) -> list[str]:
    peaks = [format_number(flops / 1e12) if flops else "-" for flops in (gpu.fp32_flops, gpu.fp16_flops)]
    return [
        gpu.name,
        gpu.usual_interconnect,
        memory(gpu.memory_bytes),
        format_rate(gpu.memory_bytes_per_s),
        *peaks,
    ]


def _presets() -> RenderableType:
    rows = [(name, preset.description) for name, preset in PRESETS.items()]
    return Group(text("preset (cluster.preset)", "bold"), labelled(rows, style=""))


def _examples() -> RenderableType:
    rows = [(name, load(path).name or "") for name, path in examples().items()]
    return Group(text("example (simdist predict NAME)", "bold"), labelled(rows, style=""))


_LISTS: dict[str, Callable[[], RenderableType]] = {
    "models": _models,
    "gpus": _gpus,
    "presets": _presets,
    "examples": _examples,
}

Kind = Annotated[
    str | None, typer.Argument(metavar="|".join(_LISTS), help="By default, all.", show_default=False)
]


def list_built_ins(kind: Kind = None) -> None:
    """List the built-in models, GPUs, presets and examples."""
    if kind is not None and kind.lower() not in _LISTS:
        raise refusal("", f"there is no list of {kind!r}; {suggest(kind, _LISTS)}")
    show(*(view() for name, view in _LISTS.items() if kind is None or name == kind.lower()))
