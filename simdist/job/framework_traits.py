"""A framework and its year, as traits and costs."""

import tomllib
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from typing import Any

from simdist.hardware.gpus import Gpu
from simdist.scenario.schema import AttentionKernel, Framework, Placement

NEWEST_YEAR = 2026


@dataclass(frozen=True)
class Traits:
    """The defaults are typical behaviour."""

    newest: int = NEWEST_YEAR  # the year of its last release
    fused_kernels: bool = False  # hand-fused norms, softmax and activations, without a compiler
    brings_no_model: bool = False  # but it was checked on Megatron's, whose kernels it is given
    master_weights: bool = False  # 16-bit weights with a 32-bit copy, and not a cast in every pass
    fp16_gradient_bytes: int = 4  # the type that gradients are summed and reduced in, under fp16
    shards_narrow_gradients: bool = False  # from ZeRO-2 on, that type also holds under bf16
    widens_gradients: bool = False  # 16-bit gradients also have a 32-bit copy for the optimizer
    keeps_narrow_gradients: bool = False  # 32-bit sums of gradients do not replace the 16-bit ones
    channels_last: bool = True  # images are laid out as tensor cores want them, without a compiler
    dispatch_once_per_node: bool = False  # a token crosses the network once for all its experts on a node
    fused_accumulation: bool = False  # the weight-gradient product adds to the sum itself
    recompute_by_op: bool = False
    gradient_overlap: bool = False
    overlap: bool = True  # gradients leave during the backward pass
    overlap_gather: bool = True  # sharded weights are gathered during the next forward pass
    overlap_sends: bool = True  # a pipeline stage works on while it sends
    bucket_bytes: float = 25 * 2**20
    drives_node: bool = False  # with servers or plain copies, one process drives all of a node's GPUs
    placement: Placement = "split"


@cache
def _eras() -> dict[str, list[dict[str, Any]]]:
    return tomllib.loads((files("simdist.job") / "data" / "frameworks.toml").read_text(encoding="utf-8"))


@cache
def traits_of(framework: Framework, year: int = NEWEST_YEAR) -> Traits:
    merged = {key: value for era in _eras()[framework] if era["since"] <= year for key, value in era.items()}
    del merged["since"]
    return Traits(**merged)


def timed_attention(asked: AttentionKernel | None, gpu: Gpu) -> AttentionKernel:
    """The kernel that stands in for the one asked for, which may need a later GPU."""
    lacks_it = asked == "flash3" and usual_attention(gpu, NEWEST_YEAR) != "flash3"
    return "flash2" if lacks_it else asked or "standard"


def usual_attention(gpu: Gpu, year: int) -> AttentionKernel:
    """FlashAttention came out in 2022, its second version in 2023, and its third, for Hopper, in 2024."""
    if year < 2022 or not gpu.has_bf16:  # like bf16, it needs Ampere
        return "standard"
    if year >= 2024 and gpu.is_hopper_or_later:
        return "flash3"
    return "flash1" if year == 2022 else "flash2"
