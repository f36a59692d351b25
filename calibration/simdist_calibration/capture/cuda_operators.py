"""Sends operators down the paths that they take on CUDA, where a build without it would take others."""

from collections.abc import Callable
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.nn.modules._functions import SyncBatchNorm
from torch.optim import optimizer
from torch.utils import _foreach_utils

from simdist.hardware.gpus import Gpu
from simdist_calibration.capture.recorder import Recorder
from simdist_calibration.operators import attention_as_on_cuda

# CUDA has a kernel for each of these. Without one, PyTorch would spell it out in other operators.
_SINGLE_KERNELS = ("silu_backward", "mish_backward", "_fused_rms_norm", "native_channel_shuffle")

_libraries: list[Any] = []  # their kernels last as long as they do


def take_cudas_paths(recorder: Recorder, gpu: Gpu) -> None:
    """For the rest of the process."""

    def attend(queries: Tensor, keys: Tensor, *args: Any, **kwargs: Any) -> Any:
        if queries.element_size() == 2 and queries.shape[1] != keys.shape[1]:  # only flash takes such groups
            recorder.has_flash = gpu.has_bf16
        return attention_as_on_cuda(gpu.has_bf16)(queries, keys, *args, **kwargs)

    library: Any = torch.library.Library("aten", "IMPL")  # type: ignore[no-untyped-call]
    _libraries.append(library)
    library.impl("scaled_dot_product_attention", attend, "AutogradCUDA")
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    for name in _SINGLE_KERNELS:
        if hasattr(torch.ops.aten, name) and not has_kernel(f"aten::{name}", "CUDA"):
            library.impl(name, lambda *_: None, "CUDA")  # the tracer comes first, so it is never called
    for name, shapes in _SHAPES.items():
        if not has_kernel(f"aten::{name}", "Meta"):
            library.impl(name, shapes, "Meta")
    for module in (optimizer, _foreach_utils):  # or they would loop over the tensors
        module._foreach_supported_types.append(FakeTensor)
    torch.backends.cudnn.is_acceptable = lambda tensor: False  # a recurrent layer would ask cuDNN itself
    torch.backends.mha.set_fastpath_enabled(False)  # it is for evaluation, and reads its masks
    _trust_that_no_rank_is_empty(recorder)


def _trust_that_no_rank_is_empty(recorder: Recorder) -> None:
    """A synchronised batch norm stops to look, and would find its count among values that are not known."""
    normalize = SyncBatchNorm.forward

    def forward(*args: Any) -> Any:
        with patch.object(torch.cuda, "is_current_stream_capturing", lambda: True):
            output = normalize(*args)  # type: ignore[no-untyped-call]
        recorder.synchronize(recorder.clock(recorder.stream))
        return output

    SyncBatchNorm.forward = staticmethod(forward)  # type: ignore[method-assign]


def _by_channel(count: int) -> Callable[..., tuple[Tensor, ...]]:
    return lambda images, *_: tuple(
        images.new_empty(images.shape[1], dtype=torch.float32) for _ in range(count)
    )


def _gru_gradients(state: Tensor, _: Tensor, has_bias: bool) -> tuple[Tensor | None, ...]:
    rows, gates = len(state), 3 * state.shape[1]
    biases = (state.new_empty(gates) if has_bias else None for _ in range(2))
    return state.new_empty(rows, gates), state.new_empty(rows, gates), torch.empty_like(state), *biases


# The results of operators that only CUDA has.
_SHAPES: dict[str, Callable[..., object]] = {
    "batch_norm_stats": _by_channel(2),
    "batch_norm_gather_stats_with_counts": _by_channel(2),
    "batch_norm_backward_reduce": _by_channel(4),
    "batch_norm_elemt": lambda images, *_: torch.empty_like(images),
    "batch_norm_backward_elemt": lambda images, *_: torch.empty_like(images),
    "_thnn_fused_gru_cell": lambda _, __, state, *___: (torch.empty_like(state), state.repeat(1, 5)),
    "_thnn_fused_gru_cell_backward": _gru_gradients,
    **{
        f"_ctc_loss_backward{kind}": lambda _, scores, *__: torch.empty_like(scores)
        for kind in ("", ".Tensor")
    },
}
