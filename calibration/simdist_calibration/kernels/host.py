"""The host's time for each operator of an eager transformer."""

from simdist.models.kernels import Kernel
from simdist.scenario.schema import Model, Training
from simdist_calibration.device import DeviceUnderTest
from simdist_calibration.kernels.cases import usual_precision
from simdist_calibration.nets.building import described_net
from simdist_calibration.operators import Call
from simdist_calibration.profiling.shapes import KernelRecorder
from simdist_calibration.timing import Effort, measure

# A Llama so small that the GPU is never what it waits for.
_MODEL = Model(layers=4, hidden=128, heads=2, ffn=256, gated=True, vocab=256)
_TRAINING = Training(seq_len=16)


class _Counter(KernelRecorder):  # type: ignore[no-untyped-call]
    operators: int = 0

    def note(self, call: Call, kernels: list[Kernel]) -> None:
        self.operators += 1


def time_operator(device: DeviceUnderTest, effort: Effort) -> float:
    """Both passes under autocast, over their operators that launch a kernel: as a capture counts them."""
    net = described_net(_MODEL, _TRAINING, device.torch_device, usual_precision(device))
    with device.torch_device:
        batch = net.batch(1)

    def passes() -> None:
        net.module.zero_grad()
        net.run_pass(batch)

    seconds, _ = measure(passes, device, effort)
    with _Counter(net.module) as counter:
        passes()
    return float(seconds / counter.operators)
