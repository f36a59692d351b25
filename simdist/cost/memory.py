"""What a GPU holds for each parameter, and what it needs on top of its tensors."""

from dataclasses import dataclass

from simdist.hardware.gpus import Gpu
from simdist.scenario.schema import Optimizer

OPTIMIZER_STATES: dict[Optimizer, int] = {"sgd": 0, "momentum": 1, "adam": 2, "lamb": 2}

_RUNTIME_BYTES = 0.6 * 2**30  # the CUDA context and library workspaces
_COMMUNICATION_BYTES = 0.6 * 2**30  # NCCL's buffers
_ALLOCATOR_SLACK = 0.04  # reserved but not allocated, when the allocator is pressed


@dataclass(frozen=True)
class Numerics:
    """Bytes per parameter."""

    value_bytes: int  # as kernels use it
    weight_bytes: int  # sharded by ZeRO-3
    gradient_bytes: int  # sharded from ZeRO-2 on
    optimizer_bytes: int  # master copies and states, sharded from ZeRO-1 on
    narrow_gradient_bytes: int = 0  # a 16-bit gradient that is kept beside the 32-bit sum

    def held(self, parameters: float, trained: bool, zero_stage: int, shards: int) -> dict[str, float]:
        """By part, for parameters that `shards` GPUs may divide among them."""
        if not trained:
            return {"weights": parameters * self.value_bytes / (shards if zero_stage >= 3 else 1)}
        parts = {
            "optimizer": self.optimizer_bytes,
            "gradients": self.gradient_bytes + self.narrow_gradient_bytes,
            "weights": self.weight_bytes,
        }
        return {
            part: parameters * size_bytes / (shards if zero_stage >= first_sharded else 1)
            for first_sharded, (part, size_bytes) in enumerate(parts.items(), 1)
        }


def needed_bytes(allocated_bytes: float, device: Gpu, gpus: int) -> float:
    """What has to be on the device for tensors of this size to be allocated."""
    of_cuda = 0 if device.is_cpu else _RUNTIME_BYTES + _COMMUNICATION_BYTES * (gpus > 1)
    return allocated_bytes * (1 + _ALLOCATOR_SLACK) + of_cuda


def fused_update_bytes(optimizer: Optimizer) -> float:
    """Memory traffic per parameter of an optimizer step in one fused pass.

    It reads the gradient, then reads and writes the weight and each state. LAMB passes twice, for its norms.
    """
    return (12.0 + 8 * OPTIMIZER_STATES[optimizer]) * (1.5 if optimizer == "lamb" else 1)
