"""What a GPU needs on top of its tensors."""

from simdist.hardware.gpus import Gpu

_RUNTIME_BYTES = 0.6 * 2**30  # the CUDA context and library workspaces
_COMMUNICATION_BYTES = 0.6 * 2**30  # NCCL's buffers

# What the caching allocator cannot hand out again when it is pressed, as shares of the activations and logits
# at their peak: the medians of sixteen traced jobs, replayed by its rules on ever smaller cards. Inputs that
# are kept for recomputing are small and long-lived, and split the large blocks that they are cut from.
_FRAGMENTED, _FRAGMENTED_BY_RECOMPUTING = 0.07, 0.19


def needed_bytes(
    allocated_bytes: float, device: Gpu, gpus: int, working_bytes: float = 0.0, recomputed_share: float = 0.0
) -> float:
    """What has to be on the device for this peak, if activations and logits reach `working_bytes`."""
    runtime_bytes = device.context_bytes or _RUNTIME_BYTES
    of_cuda = 0 if device.is_cpu else runtime_bytes + _COMMUNICATION_BYTES * (gpus > 1)
    fragmented = _FRAGMENTED + (_FRAGMENTED_BY_RECOMPUTING - _FRAGMENTED) * recomputed_share
    return allocated_bytes + working_bytes * fragmented + of_cuda
