"""Carries a profile's times over to another GPU or precision."""

from simdist.cost.kernels import KernelTimer
from simdist.hardware.gpus import Gpu, find_gpu, gpus_called
from simdist.job.notes import Notes
from simdist.models.catalog import MODELS
from simdist.models.layer import Setting, kernels_of
from simdist.models.profile import Profile
from simdist.scenario.schema import Precision, bytes_per_value


def profile_scale(profile: Profile, gpu: Gpu, precision: Precision, notes: Notes) -> float:
    """What a profile's times are multiplied by on another GPU or in another precision."""
    source, source_precision = _profiled_gpu(profile.gpu, gpu, notes), profile.precision or precision
    if (source, source_precision) == (gpu, precision):
        return 1.0

    def typical_s(device: Gpu, numbers: Precision) -> float:
        timer = KernelTimer.of(device, numbers)
        layers = MODELS["resnet50"].layers(Setting(64, bytes_per_value(numbers), image_size=224))
        return sum(
            timer.seconds(kernel) for one in layers for kernel in kernels_of(one.forward + one.backward)
        )

    scale = typical_s(gpu, precision) / typical_s(source, source_precision)
    notes.warn(
        f"The profile was measured on {source.name} in {source_precision}. Its times are multiplied by "
        f"{scale:.3g} for {gpu.name} in {precision}, as ResNet-50's would be; measure there to be sure."
    )
    return scale


def _profiled_gpu(name: str | None, gpu: Gpu, notes: Notes) -> Gpu:
    known = gpus_called(name or "")
    if name is None or gpu.name.lower() == name.lower() or gpu.name in known:
        return gpu
    if not known:
        notes.warn(f"The profile's GPU, {name!r}, is not a built-in name, so its times are used as measured.")
    return find_gpu(known[0]) if known else gpu
