"""What cannot be captured, each with its way round. Using one ends the capture."""

import builtins
import functools
from collections.abc import Callable
from importlib.util import find_spec
from types import ModuleType
from typing import Any
from unittest.mock import MagicMock

import torch

from simdist.scenario.spellings import folded
from simdist_calibration.capture.ending import DESCRIBE, caller, refuse
from simdist_calibration.capture.importing import when_imported

_FUSED = (
    f"Run it without for an upper bound, or {DESCRIBE}, with software.fused_kernels and software.fused_loss"
)
QUANTIZED = f"bitsandbytes is not captured; {DESCRIBE}, with training.base_weights or optimizer: adam-8bit"
# By a module that a script may need: why it is not captured, and the way round.
_WAYS_ROUND = {
    "bitsandbytes": QUANTIZED,
    "deepspeed": f"DeepSpeed is not captured; {DESCRIBE}, with software.framework: deepspeed",
    "triton": f"the script's Triton kernel cannot run without a GPU. {_FUSED}",
    "liger_kernel": f"the script's Liger kernels cannot run without a GPU. {_FUSED}",
    "torch.utils.cpp_extension": f"the script's own C++ or CUDA kernel cannot be captured. {_FUSED}",
    "flash_attn": "flash-attn cannot run without a GPU; scaled_dot_product_attention takes the same kernel",
    "torch.cuda.graphs": "CUDA graphs are not captured. Run it without; the host's share is then too large",
    "torch.nn.attention.flex_attention": "flex attention has to be compiled; use sdpa in its place",
    "torch.distributed.pipelining": f"a pipeline's ranks differ; {DESCRIBE}, with parallel.pipeline",
}
# What a script calls when it really uses one of those.
_ENTRIES = {
    "deepspeed": ("initialize",),
    "bitsandbytes.nn.modules": ("Linear4bit.__init__", "Linear8bitLt.__init__"),
    "bitsandbytes.optim.optimizer": ("Optimizer8bit.__init__",),
    "triton.runtime.jit": ("JITFunction.run",),
    "triton.runtime.autotuner": ("Autotuner.run",),
    "torch.utils.cpp_extension": ("load", "load_inline"),
    "flash_attn.flash_attn_interface": ("_flash_attn_forward", "_flash_attn_varlen_forward"),
    "torch.cuda.graphs": ("CUDAGraph.__new__",),
    "torch.nn.attention.flex_attention": ("_validate_sdpa_input",),
    "torch.distributed.pipelining.stage": ("_PipelineStageBase.__init__",),
}


def refuse_uncaptured() -> None:
    """Each library is patched as the script imports it."""
    for module, entries in _ENTRIES.items():
        when_imported(module, functools.partial(_refuse_calls, entries=entries))
    if not find_spec("triton"):
        _stand_in_for_triton()
    torch.nn.DataParallel.__init__ = _refuse_data_parallel(torch.nn.DataParallel.__init__)  # type: ignore[method-assign]


def way_round(error: Exception) -> str | None:
    """If the script failed for want of a package that could not be captured anyway."""
    named = (way for name, way in _WAYS_ROUND.items() if folded(name) in folded(error))
    return next(named, None) if isinstance(error, ImportError) else None


def _refuse_calls(module: ModuleType, entries: tuple[str, ...]) -> None:
    def refusing(*_: object, **__: object) -> None:
        way = next(way for name, way in _WAYS_ROUND.items() if module.__name__.startswith(name))
        refuse(f"at {caller()}: {way}")

    for entry in entries:
        *owners, name = entry.split(".")
        setattr(functools.reduce(getattr, owners, module), name, refusing)


def _stand_in_for_triton() -> None:
    """A CUDA build of torch brings Triton, so libraries import it for kernels that may never be launched."""
    triton, do_import = MagicMock(__version__="3.7.0"), builtins.__import__
    triton.jit.return_value.side_effect = lambda _: triton.jit.return_value
    triton.jit.return_value.__getitem__.side_effect = lambda _: refuse(
        f"at {caller()}: {_WAYS_ROUND['triton']}"
    )
    triton.autotune.return_value = triton.heuristics.return_value = lambda kernel: kernel

    def import_(
        name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> Any:
        package = name.partition(".")[0]
        if level or package != "triton" or (globals or {}).get("__name__", "").startswith("torch."):
            return do_import(name, globals, locals, fromlist, level)
        return functools.reduce(getattr, name.split(".")[1:] if fromlist else (), triton)

    builtins.__import__ = import_


def _refuse_data_parallel(make: Callable[..., None]) -> Callable[..., None]:
    def init(wrapper: Any, *args: Any, **kwargs: Any) -> None:
        if torch.cuda.device_count() > 1:
            refuse(
                "nn.DataParallel is not captured. Use DistributedDataParallel, or capture it with --gpus 1"
            )
        make(wrapper, *args, **kwargs)

    return init
