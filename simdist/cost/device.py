"""A GPU as a roofline whose arithmetic is counted in tiles: one to an SM, wave after wave."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from types import MappingProxyType

from simdist.cost.constants import constants
from simdist.hardware.gpus import Gpu
from simdist.models.block_scaling import BLOCK_SCALED_BYTES
from simdist.scenario.schema import Precision, bytes_per_value, is_narrow

_TILES = ((256, 128), (128, 128), (128, 64), (64, 64), (128, 32), (64, 32))  # of the output; largest first


@dataclass(frozen=True, slots=True)
class Cores:
    """A GPU's vector units or its tensor cores, at the clock that its power limit allows."""

    tensor: bool
    sms: int
    flops: float
    ceiling_flops: float  # the datasheet's rate, which on a GeForce is half of what the die can do
    efficiency: float  # of a long product in the largest tiles
    tiles: tuple[tuple[int, int, float], ...]  # height, width, and FLOPs' worth of time per value of k
    ramp_depth: float
    split_depth: float
    tail_share: float

    @classmethod
    def of(cls, gpu: Gpu, precision: Precision, fitted: dict[str, float]) -> "Cores":
        """The units that run `precision` on `gpu`, under the kernel constants `fitted`."""
        peak = gpu.peak_flops(precision)
        has_tensor_cores = gpu.tf32_flops is not None or not gpu.modest_fp16
        tensor = has_tensor_cores and precision != "fp32" and gpu.native_flops(precision) is not None
        unit = "tensor" if tensor else "vector"
        load_flops = gpu.tensor_load_flops(precision) if tensor else gpu.fp32_flops
        full_clock_w = fitted[f"{unit}_joules_per_flop"] * load_flops
        # Voltage falls with the clock, so power goes about as the clock's square.
        clock = min(1.0, math.sqrt((gpu.tdp_w or math.inf) / full_clock_w))
        # cuBLAS keeps about the same share of the 8-bit peak as of the 16-bit one (ml-engineering: 72 and
        # 73% on a GB200). Starting a tile and writing it take as long in any format, and so count for more.
        speedup = peak / gpu.peak_flops("bf16") if precision in BLOCK_SCALED_BYTES else 1.0
        return cls(
            tensor=tensor,
            sms=gpu.sms,
            flops=(gpu.tensor_flops(precision) if tensor else peak) * clock,
            ceiling_flops=peak,
            efficiency=fitted["fp8_efficiency" if tensor and precision == "fp8" else f"{unit}_efficiency"],
            tiles=_priced_tiles(fitted[f"{unit}_load_cost"]),
            ramp_depth=fitted[f"{unit}_ramp_depth"] * speedup,
            split_depth=fitted["split_depth"],
            tail_share=fitted["tail_share"],
        )

    def product_s(self, m: int, n: int, k: int, batch: int = 1, speed: float = 1.0) -> float:
        """The arithmetic of `batch` products of (m × k)(k × n), in whichever tile suits them best.

        `speed` is that of the kernel, relative to the library's plain matrix product.
        """
        long, short = (m, n) if m > n else (n, m)
        sms, depth = self.sms, round_up(k, 32 if self.tensor else 8)  # tiles walk along k in such steps
        least = math.inf
        for height, width, cost in self.tiles:
            tiles = batch * -(-long // height) * -(-short // width)
            if tiles < sms:  # the idle SMs take slices of k
                slices = max(1.0, min(sms / tiles, depth / self.split_depth))
                work = cost * (depth / slices + self.ramp_depth) * sms
            else:
                work = cost * (depth + self.ramp_depth) * (tiles + self.tail_share * (-tiles % sms))
            if work < least:
                least = work
        return max(least / (self.flops * self.efficiency * speed), 2 * batch * m * n * k / self.ceiling_flops)


@dataclass(frozen=True, slots=True, eq=False)
class Device:
    """One GPU working in one precision. Under a narrow one, `cores` are the 16-bit ones that run the rest."""

    fitted: Mapping[str, float]
    cores: Cores
    vector_cores: Cores
    narrow_cores: Cores | None
    block_scaled_bytes: float | None  # of their operands, in a format whose casts the layers list
    value_bytes: int
    memory_bytes_per_s: float

    @classmethod
    def of(cls, gpu: Gpu, precision: Precision) -> "Device":
        """With its generation's kernel constants, or those that calibration fitted on it.

        The same constants give the same object, so that times taken on it can be kept.
        """
        usual = constants("kernels", gpu.generation)
        if gpu.is_calibrated_cpu:
            usual |= constants("cpu", "default")
        return cls._with(gpu, precision, tuple(usual.items()))

    @classmethod
    @lru_cache(maxsize=64)
    def _with(cls, gpu: Gpu, precision: Precision, usual: tuple[tuple[str, float], ...]) -> "Device":
        tuning = gpu.tuning(precision)
        fitted = dict(usual + tuning.constants if tuning else usual)
        has_narrow = is_narrow(precision) and gpu.native_flops(precision)
        return cls(
            MappingProxyType(fitted),
            cores=Cores.of(gpu, "bf16" if is_narrow(precision) else precision, fitted),
            vector_cores=Cores.of(gpu, "fp32", fitted),
            narrow_cores=Cores.of(gpu, precision, fitted) if has_narrow else None,
            block_scaled_bytes=BLOCK_SCALED_BYTES.get(precision),
            value_bytes=bytes_per_value(precision),
            memory_bytes_per_s=gpu.memory_bytes_per_s,
        )

    @property
    def stream_bytes_per_s(self) -> float:
        """What a memory-bound kernel reaches. A CPU's other rate is that of pages that it must first map."""
        fitted = self.fitted
        return self.memory_bytes_per_s * fitted.get("cached_efficiency", fitted["memory_efficiency"])

    def stream_s(self, size_bytes: float, launches: int = 1) -> float:
        """Kernels that only run through memory from end to end."""
        return launches * self.fitted["floor_s"] + size_bytes / self.stream_bytes_per_s

    def roofline_s(self, arithmetic_s: float, size_bytes: float) -> float:
        """A tiled kernel. The corner is rounded: arithmetic and memory traffic never overlap perfectly."""
        fitted = self.fitted
        memory_s = size_bytes / (self.memory_bytes_per_s * fitted["tiled_memory_efficiency"])
        sharpness = fitted["roofline_sharpness"]
        return fitted["floor_s"] + math.pow(arithmetic_s**sharpness + memory_s**sharpness, 1 / sharpness)


def round_up(size: int, step: int) -> int:
    """The least multiple of `step` that is at least `size`."""
    return size + -size % step


def _priced_tiles(load_cost: float) -> tuple[tuple[int, int, float], ...]:
    """A small tile loads more operands for each FLOP than the largest does."""
    loads = [1 + load_cost * (1 / height + 1 / width) for height, width in _TILES]
    return tuple((h, w, 2 * h * w * load / loads[0]) for (h, w), load in zip(_TILES, loads, strict=True))
