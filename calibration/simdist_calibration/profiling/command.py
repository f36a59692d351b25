"""The body of `simdist calibrate model`, and what it prints."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import torch
from rich.console import RenderableType

from simdist.errors import refusal
from simdist.formatting import format_duration, format_number
from simdist.importing.imported_file import profile_text
from simdist.job.calibration import NOISY_SPREAD
from simdist.models.catalog import catalog_name
from simdist.models.kernels import write_kernels
from simdist.models.names import named_model
from simdist.models.profile import GRADIENTS_COLUMN, KERNEL_COLUMNS, MEMORY_COLUMNS, MeasuredLayer
from simdist.scenario.schema import Model, Precision, Training
from simdist.views.prediction import memory, small_print
from simdist.views.terminal import Figures, show, text
from simdist_calibration.device import DeviceUnderTest, first_line, is_out_of_memory, listed_name, open_device
from simdist_calibration.nets.building import described_net, factory_files, own_net, set_math
from simdist_calibration.nets.net import Net
from simdist_calibration.profiling.layers import QUICK, THOROUGH, TimedLayers, time_layers
from simdist_calibration.profiling.shapes import capture
from simdist_calibration.timing import Effort

FACTORY_BATCH = 32

TOLERANCE = 0.05  # between the layers' sum and the pass without hooks
META = torch.device("meta")

_TIME_HEADERS = "forward", "backward", "sum of layers", "whole pass", "difference"


@dataclass(frozen=True)
class ProfileRequest:
    model: str  # a built-in name, or package.module:factory
    batches: list[int]  # none means the usual ones
    precision: Precision
    seq_len: int | None = None
    image_size: int | None = None

    @property
    def files(self) -> list[Path]:
        """The user's own code, which the profile must not replace."""
        return factory_files(self.model) if ":" in self.model else []

    def build(self, place: torch.device) -> Net:
        """The model as a net on `place`, with random weights."""
        if ":" in self.model:
            return own_net(self.model, place, self.precision)
        training = Training(seq_len=self.seq_len, image_size=self.image_size)
        return described_net(Model(name=_net_name(self.model)), training, place, self.precision)


def profile_model(request: ProfileRequest, device_name: str | None, *, quick: bool) -> tuple[str, bool]:
    """Profiles the model, or without a device captures its shapes, and prints a summary.

    Returns the profile's text, and whether it is complete.
    """
    batches, profiling, complete = _batches(request), _Profiling(), False
    device = None if device_name is None else open_device(device_name)
    with suppress(KeyboardInterrupt):
        if device:
            set_math(request.precision, device)
            profiling.warnings += filter(None, [device.rivals()])
            profiling.measure(_built_on(device, request), batches, device, QUICK if quick else THOROUGH)
        else:
            profiling.capture(request, batches)
        complete = True
    where = f"on {device.name}" if device else "by shape"
    show(*_profile_view(f"{request.model} in {request.precision}, {where}", profiling))
    if complete and not profiling.layers:
        raise refusal("--batches", "none could be run; try smaller ones, or --shapes-only")
    return profile_csv(profiling.layers, _labels(request, device)) if profiling.layers else "", complete


def profile_csv(by_batch: Mapping[int, Sequence[MeasuredLayer]], labels: Mapping[str, str]) -> str:
    """The text of a file for `model.profile`. `labels` are columns that are the same in every row."""
    return profile_text(
        [_row(layer, batch, labels) for batch, layers in by_batch.items() for layer in layers]
    )


def timing_warnings(when: str, timed: TimedLayers) -> list[str]:
    """Warnings that begin with `when`, if the layers do not sum to the pass or the passes are noisy."""
    warnings = []
    if abs(excess := timed.layers_s / timed.pass_s - 1) > TOLERANCE:
        warnings.append(f"{when}, the layers' sum is {excess:+.0%} off the whole pass; it was not rescaled.")
    if timed.spread > NOISY_SPREAD:
        warnings.append(f"{when}, passes spread by {timed.spread:.0%}; is the device busy?")
    return warnings


@dataclass
class _Profiling:
    layers: dict[int, list[MeasuredLayer]] = field(default_factory=dict)  # by batch size
    timed: dict[int, TimedLayers] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)

    def measure(self, net: Net, batches: Iterable[int], device: DeviceUnderTest, effort: Effort) -> None:
        for batch in batches:
            try:
                timed = time_layers(net, batch, device, effort)
            except (RuntimeError, MemoryError, ValueError) as error:
                cause = "ran out of memory" if is_out_of_memory(error) else f"failed ({first_line(error)})"
                self.warnings.append(f"Batch {batch} {cause}, and is left out.")
            else:
                if self._keep(batch, timed.layers):
                    self.timed[batch] = timed
                    self.warnings += timing_warnings(f"At batch {batch}", timed)
            net.module.zero_grad()
            device.release_memory()

    def capture(self, request: ProfileRequest, batches: Iterable[int]) -> None:
        try:
            net = request.build(META)
            for batch in batches:
                layers, warnings = capture(net, batch)
                self._keep(batch, layers)
                self.warnings += sorted(warnings)
        except RuntimeError as error:
            cause = f"it cannot run on the meta device, where tensors hold no values: {first_line(error)}"
            raise refusal("MODEL", cause) from None

    def _keep(self, batch: int, layers: list[MeasuredLayer]) -> bool:
        """Batches are interpolated row by row, so all must have the same layers."""
        first = next(iter(self.layers.values()), layers)
        if _outline(layers) != _outline(first):
            self.warnings.append(f"Batch {batch} runs other layers than the first batch, and is left out.")
            return False
        self.layers[batch] = layers
        return True


def _net_name(name: str) -> str:
    """Only simdist's own models have PyTorch versions here, so one stands for the Hub's of its shape."""
    return catalog_name(name) or name


def _batches(request: ProfileRequest) -> list[int]:
    """Also refuses an input size that the model has no use for."""
    training_defaults = (
        None if ":" in request.model else named_model(_net_name(request.model)).architecture.training_defaults
    )
    for size in ("seq_len", "image_size"):
        if getattr(request, size) and not getattr(training_defaults, size, None):
            option = "--" + size.replace("_", "-")
            raise refusal(option, f"it does not apply to {request.model}")
    usual = training_defaults.micro_batch if training_defaults else FACTORY_BATCH
    return request.batches or sorted({max(usual // part, 1) for part in (4, 2, 1)})


def _labels(request: ProfileRequest, device: DeviceUnderTest | None) -> dict[str, str]:
    labels = {"model": request.model, "precision": request.precision}
    return labels | {"gpu": listed_name(device) or device.name} if device else labels


def _built_on(device: DeviceUnderTest, request: ProfileRequest) -> Net:
    try:
        return request.build(device.torch_device)
    except (RuntimeError, MemoryError) as error:
        if is_out_of_memory(error):
            cause = f"its weights do not fit on {device.name}; --shapes-only needs no memory"
            raise refusal("MODEL", cause) from None
        raise


def _outline(layers: list[MeasuredLayer]) -> list[tuple[str, float]]:
    return [(layer.name, layer.param_bytes) for layer in layers]


def _profile_view(title: str, profiling: _Profiling) -> list[RenderableType | None]:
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


def _times(timed: TimedLayers) -> list[str]:
    forward_s = sum(layer.forward_s for layer in timed.layers)
    seconds = forward_s, timed.layers_s - forward_s, timed.layers_s, timed.pass_s
    return [*map(format_duration, seconds), f"{timed.layers_s / timed.pass_s - 1:+.1%}"]


def _gigaflops(layers: list[MeasuredLayer]) -> list[str]:
    kernels = (kernel for layer in layers for one_way in layer.kernels or () for kernel in one_way)
    return [format_number(sum(kernel.flops for kernel in kernels) / 1e9)]


def _row(layer: MeasuredLayer, batch: int, labels: Mapping[str, str]) -> dict[str, object]:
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
