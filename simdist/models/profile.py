"""A model known only by its layers' measured times, or by their captured kernels."""

from bisect import bisect_left
from dataclasses import dataclass
from typing import NamedTuple

from simdist.models.kernels import Kernel, Measured, Pointwise
from simdist.models.layer import Feature, Habits, Layer, Setting, Tensor
from simdist.scenario.errors import LayoutError, Problem
from simdist.scenario.schema import Precision, bytes_per_value

# Operations that work in place or return a view, and so add nothing to what autograd holds.
ALIASING = frozenset({"relu", "add", "view", "flatten", "reshape", "identity"})


class Timing(NamedTuple):
    """One layer, measured on a whole batch."""

    name: str
    kind: str
    forward_s: float
    backward_s: float
    param_bytes: float
    output_bytes: float
    saved_bytes: float | None = None  # this and the rest are None where the file does not say
    working_bytes: float | None = None
    gradient_bytes: tuple[int, ...] | None = None  # of each trained tensor, as their gradients become ready
    kernels: tuple[tuple[Kernel, ...], ...] | None = None  # forward and backward, in place of the times


@dataclass(frozen=True)
class Profile:
    """Timings by batch size. `gpu` and `precision` are what the file says they were taken with."""

    timings: dict[int, tuple[Timing, ...]]
    gpu: str | None = None
    precision: Precision | None = None
    features: frozenset[Feature] = frozenset()

    @property
    def batches(self) -> tuple[int, ...]:
        return tuple(sorted(self.timings))

    @property
    def captured(self) -> bool:
        """Whether it holds kernels for simdist to time, and no times."""
        return self.timings[self.batches[0]][0].kernels is not None

    @property
    def habits(self) -> Habits:
        return Habits(self.batches[-1], "momentum", mixed_precision=self._value_bytes == 2)

    def parameters(self, setting: Setting) -> int:
        return sum(map(self._parameters, self.timings[self.batches[0]]))

    def sample_bytes(self, setting: Setting) -> float:
        return 0.0  # a profile starts at the first layer's output

    def warnings(self, setting: Setting) -> list[str]:
        warnings = []
        if not self.batches[0] <= setting.micro_batch <= self.batches[-1]:
            warnings.append(self._scaling_warning(setting.micro_batch))
        if setting.recompute == "full":
            warnings.append("Recomputation is timed, but a profile does not show what memory it would free.")
        if self.precision and setting.value_bytes != self._value_bytes:
            warnings.append(
                "The profile is of another precision: its activations are only scaled, and may be half off."
            )
        outputs_bytes = {sum(row.output_bytes for row in rows) for rows in self.timings.values()}
        if len(self.batches) > 1 and len(outputs_bytes) == 1:
            warnings.append(
                "The profile's outputs are the same at every batch; did its inputs follow the batch size?"
            )
        return warnings

    def layers(self, setting: Setting) -> tuple[Layer, ...]:
        if self.captured and setting.micro_batch not in self.timings:
            batches = ", ".join(map(str, self.batches))
            cause = f"the profile has shapes for batch {batches}; capture {setting.micro_batch} as well"
            raise LayoutError(Problem("training.micro_batch", cause))
        layers: list[Layer] = []
        for timing in self._at(setting.micro_batch):
            layers.append(self._layer(timing, layers[-1].output_bytes if layers else 0.0, setting))
        return tuple(layers)

    def _scaling_warning(self, batch: int) -> str:
        smallest, largest = self.batches[0], self.batches[-1]
        if smallest == largest:
            how = f"was measured only at batch {largest}; its times are scaled in proportion"
        else:
            how = f"covers batches {smallest} to {largest}; its times are extrapolated"
        caveat = ", though small batches usually run slower than that" if batch < smallest else ""
        return f"The profile {how} to batch {batch}{caveat}."

    @property
    def _value_bytes(self) -> int:
        return bytes_per_value(self.precision or "fp32")

    def _parameters(self, timing: Timing) -> int:
        return round(timing.param_bytes / self._value_bytes)

    def _at(self, batch: int) -> list[Timing]:
        """Interpolated between measured batches; beyond them, in proportion to the nearest."""
        batches = self.batches
        index = bisect_left(batches, batch)
        low, high = batches[max(index - 1, 0)], batches[min(index, len(batches) - 1)]
        if low == high:
            weights = 0.0, batch / high
        else:
            weights = (high - batch) / (high - low), (batch - low) / (high - low)
        return [_blend(*pair, *weights) for pair in zip(self.timings[low], self.timings[high], strict=True)]

    def _layer(self, timing: Timing, input_bytes: float, setting: Setting) -> Layer:
        # A row such as `x.size()` yields no activations: what crosses a cut after it is still its input.
        carries = timing.output_bytes >= setting.micro_batch
        widening = setting.value_bytes / self._value_bytes if self.precision else 1.0
        made_bytes = timing.output_bytes * widening if carries else 0.0
        tensors = self._tensors(timing)
        forward, backward = _work(timing, widening, trained=any(tensor.trained for tensor in tensors))

        def given_or(size_bytes: float | None, assumed_bytes: float) -> float:
            return assumed_bytes if size_bytes is None else size_bytes * widening

        layer = Layer(
            name=timing.name,
            forward=forward,
            backward=backward,
            tensors=tensors,
            output_bytes=made_bytes or input_bytes,
            saved_bytes=given_or(timing.saved_bytes, 0.0 if timing.kind in ALIASING else made_bytes),
            working_bytes=given_or(timing.working_bytes, input_bytes + made_bytes),
        )
        return layer.checkpointed(layer.saved_bytes) if setting.recompute == "full" else layer

    def _tensors(self, timing: Timing) -> tuple[Tensor, ...]:
        """A layer's last tensor is the first to get its gradient. Those that get none are frozen."""
        ready_bytes = (timing.param_bytes,) if timing.gradient_bytes is None else timing.gradient_bytes
        trained = [round(size_bytes / self._value_bytes) for size_bytes in reversed(ready_bytes)]
        frozen = Tensor((self._parameters(timing) - sum(trained),), trained=False)
        return tuple(one for one in (frozen, *(Tensor((size,)) for size in trained)) if one.size > 0)


def _work(timing: Timing, widening: float, *, trained: bool) -> tuple[tuple[Kernel, ...], ...]:
    """Forward, then backward."""
    if timing.kernels is not None:
        return tuple(tuple(_widened(kernel, widening) for kernel in one_way) for one_way in timing.kernels)
    half = timing.backward_s / 2
    split = Measured(half), Measured(half, weight_gradient=True)
    return (Measured(timing.forward_s),), split if trained else (Measured(timing.backward_s),)


def _widened(kernel: Kernel, widening: float) -> Kernel:
    if isinstance(kernel, Pointwise):
        return Pointwise(kernel.size_bytes * widening, kernel.launches)
    return kernel


def _blend(low: Timing, high: Timing, low_weight: float, high_weight: float) -> Timing:
    blended = {
        column: low_weight * getattr(low, column) + high_weight * getattr(high, column)
        for column in ("forward_s", "backward_s", "output_bytes", "saved_bytes", "working_bytes")
        if getattr(high, column) is not None
    }
    return high._replace(**blended)
