"""Profiles a model at several batch sizes, keeping what it has whatever goes wrong with the next."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import torch

from simdist.models.profile import Timing
from simdist.scenario.errors import refusal
from simdist_calibration.device import Device, is_out_of_memory
from simdist_calibration.nets.net import Net
from simdist_calibration.profiling.capture import capture
from simdist_calibration.profiling.times import Timed, time_layers
from simdist_calibration.timing import NOISY_SPREAD, Effort

TOLERANCE = 0.05  # between the layers' sum and the pass without hooks
META = torch.device("meta")


@dataclass
class Profiling:
    layers: dict[int, list[Timing]] = field(default_factory=dict)  # by batch size
    timed: dict[int, Timed] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)

    def measure(
        self, build: Callable[[torch.device], Net], batches: Iterable[int], device: Device, effort: Effort
    ) -> None:
        net = _built_on(device, build)
        for batch in batches:
            try:
                timed = time_layers(net, batch, device, effort)
            except (RuntimeError, MemoryError, ValueError) as error:
                cause = "ran out of memory" if is_out_of_memory(error) else f"failed ({_gist(error)})"
                self.warnings.append(f"Batch {batch} {cause}, and is left out.")
            else:
                if self._keep(batch, timed.layers):
                    self.timed[batch] = timed
                    self.warnings += doubts(f"At batch {batch}", timed)
            net.module.zero_grad()
            device.release_memory()

    def capture(self, build: Callable[[torch.device], Net], batches: Iterable[int]) -> None:
        try:
            net = build(META)
            for batch in batches:
                layers, warnings = capture(net, batch)
                self._keep(batch, layers)
                self.warnings += sorted(warnings)
        except RuntimeError as error:
            cause = f"it cannot run on the meta device, where tensors hold no values: {_gist(error)}"
            raise refusal("MODEL", cause) from None

    def _keep(self, batch: int, layers: list[Timing]) -> bool:
        """Batches are interpolated row by row, so all must have the same layers."""
        first = next(iter(self.layers.values()), layers)
        if _outline(layers) != _outline(first):
            self.warnings.append(f"Batch {batch} runs other layers than the first batch, and is left out.")
            return False
        self.layers[batch] = layers
        return True


def doubts(when: str, timed: Timed) -> list[str]:
    found = []
    if abs(excess := timed.layers_s / timed.pass_s - 1) > TOLERANCE:
        found.append(f"{when}, the layers' sum is {excess:+.0%} off the whole pass; it was not rescaled.")
    if timed.spread > NOISY_SPREAD:
        found.append(f"{when}, passes spread by {timed.spread:.0%}; is the device busy?")
    return found


def _built_on(device: Device, build: Callable[[torch.device], Net]) -> Net:
    try:
        return build(device.torch_device)
    except (RuntimeError, MemoryError) as error:
        if is_out_of_memory(error):
            raise refusal(
                "MODEL", f"its weights do not fit on {device.name}; --shapes-only needs no memory"
            ) from None
        raise


def _outline(layers: list[Timing]) -> list[tuple[str, float]]:
    return [(layer.name, layer.param_bytes) for layer in layers]


def _gist(error: BaseException) -> str:
    return str(error).partition("\n")[0]
