"""The body of `simdist calibrate model`."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch

from simdist.models.catalog import MODELS, model_name
from simdist.scenario.errors import refusal
from simdist.scenario.schema import Model, Precision, Training
from simdist.views.terminal import show
from simdist_calibration.device import Device, open_device
from simdist_calibration.identity import listed_name
from simdist_calibration.nets.building import described_net, own_net, set_math
from simdist_calibration.nets.factory import factory_files
from simdist_calibration.nets.net import Net
from simdist_calibration.profiling.batches import Profiling
from simdist_calibration.profiling.report import profile_view
from simdist_calibration.profiling.table import profile_csv
from simdist_calibration.profiling.times import QUICK, THOROUGH

FACTORY_BATCH = 32


@dataclass(frozen=True)
class Request:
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
        if ":" in self.model:
            return own_net(self.model, place, self.precision)
        training = Training(seq_len=self.seq_len, image_size=self.image_size)
        return described_net(Model(name=self.model), training, place, self.precision)


def profile_model(request: Request, device_name: str | None, *, quick: bool) -> tuple[str, bool]:
    """Returns the profile's text, and whether it is complete. Without a device, it captures shapes."""
    batches, profiling, complete = _batches(request), Profiling(), False
    device = None if device_name is None else open_device(device_name)
    with suppress(KeyboardInterrupt):
        if device:
            set_math(request.precision, device)
            profiling.warnings += filter(None, [device.rivals()])
            profiling.measure(request.build, batches, device, QUICK if quick else THOROUGH)
        else:
            profiling.capture(request.build, batches)
        complete = True
    where = f"on {device.name}" if device else "by shape"
    show(*profile_view(f"{request.model} in {request.precision}, {where}", profiling))
    if complete and not profiling.layers:
        raise refusal("--batches", "none could be run; try smaller ones, or --shapes-only")
    return profile_csv(profiling.layers, _labels(request, device)) if profiling.layers else "", complete


def _batches(request: Request) -> list[int]:
    """Also refuses an input size that the model has no use for."""
    habits = None if ":" in request.model else MODELS[model_name(request.model)].habits
    for size in ("seq_len", "image_size"):
        if getattr(request, size) and not getattr(habits, size, None):
            option = "--" + size.replace("_", "-")
            raise refusal(option, f"it does not apply to {request.model}")
    usual = habits.micro_batch if habits else FACTORY_BATCH
    return request.batches or sorted({max(usual // part, 1) for part in (4, 2, 1)})


def _labels(request: Request, device: Device | None) -> dict[str, str]:
    labels = {"model": request.model, "precision": request.precision}
    return labels | {"gpu": listed_name(device) or device.name} if device else labels
