"""GPUs by their datasheets: dense peak rates, and the links that each is usually sold with."""

import csv
import difflib
import math
import re
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from importlib.resources import files
from typing import Any, NamedTuple

from simdist.errors import Problem, ScenarioError, suggest
from simdist.formatting import letters
from simdist.scenario.schema import (
    USUAL_GPUS_PER_NODE,
    Datasheet,
    Generation,
    InterconnectKind,
    NetworkKind,
    Precision,
    is_narrow,
)

_PCIE3_LANE_BYTES_PER_S = 8e9 / 8 * 128 / 130  # each generation doubles it
_MEMORY_TOLERANCE = 0.13  # ECC and the driver keep some of what the datasheet counts

_LEAST_TENSOR_OVER_FP32 = 4  # in 16 bits, on any die that has tensor cores
_SPEED_OVER_FP16 = {"tf32": 0.5, "fp16": 1.0, "bf16": 1.0, "fp8": 2.0, "mxfp8": 2.0, "nvfp4": 4.0}
_BRANDS = re.compile(r"\b(nvidia|tesla|geforce|amd|radeon|instinct|generation|oam|vf|hbm\d?e?)\b")
_VARIANT = re.compile(r"(?<![a-z0-9])(?:(\d{1,4}) ?gi?b?|(sxm|pcie)\d?)\b")


class GenerationFeatures(NamedTuple):
    """What the GPUs of one generation have in common, as `data/generations.toml` gives it."""

    mixed_precision: Precision | None = None  # the best 16-bit type of its tensor cores, if it has any
    block_formats: Sequence[Precision] = ()  # that those of its GPUs with 4-bit units can multiply in
    runs_flash3: bool = False
    sums_in_switch: bool = False  # its NVSwitch can do an all-reduce's sums
    links: InterconnectKind = "nvswitch"  # how an unlisted GPU with direct links is taken to be joined
    nvlinks: int = 18  # or xGMI links, on one GPU; the most of any generation, where none is on record
    link_bytes_per_s: float = 0.0  # of one NVLink, for cards whose bridges are an extra and have no rating
    graphics_nvlinks: int = 0  # a card with no more than these is a graphics card, whose links are narrower
    graphics_link_bytes_per_s: float = 0.0
    typical: Sequence[str] = ()  # the GPUs that stand for it, where a variant is faster than they are


class Tuning(NamedTuple):
    """The kernel model's constants in one precision, as they were fitted on one device."""

    precision: Precision
    constants: tuple[tuple[str, float], ...]
    sustained: bool  # at the clocks of a long run


@dataclass(frozen=True)
class Gpu:
    """A device. A rate of `None` means that it has no faster unit for that precision."""

    name: str
    generation: str
    year: int | None
    memory_bytes: float  # as `nvidia-smi` shows it, which with ECC on GDDR is less than its name says
    memory_bytes_per_s: float
    fp32_flops: float
    tf32_flops: float | None
    fp16_flops: float | None
    bf16_flops: float | None
    fp8_flops: float | None
    fp4_flops: float | None
    modest_fp16: bool | None  # see `has_modest_fp16`; None if only a user's figures tell
    sms: int
    pcie_gen: int
    nvlink_bytes_per_s: float | None  # or AMD's xGMI
    tdp_w: float | None
    usual_interconnect: InterconnectKind
    usual_gpus_per_node: int
    usual_domain: int | None  # the GPUs that NVLink joins across hosts, where it is sold in racks
    usual_network: NetworkKind
    usual_nic_bytes_per_s: float
    usual_nics: int  # in a node of its usual size
    tunings: tuple[Tuning, ...] = ()
    context_bytes: float | None = None  # what a process takes beside its tensors, where that was measured

    @property
    def features(self) -> GenerationFeatures:
        return _generations()[self.generation]

    @property
    def is_cpu(self) -> bool:
        return self.generation == "cpu"

    @property
    def is_calibrated_cpu(self) -> bool:
        return self.is_cpu and bool(self.tunings)

    @property
    def has_bf16(self) -> bool:
        return self.bf16_flops is not None

    @property
    def is_half_a_module(self) -> bool:
        """Whether it is one of the two dies of an AMD module, which software sees as two GPUs."""
        return self.name.endswith("-gcd")

    @property
    def refuses_peer_copies(self) -> bool:
        """Over PCIe, as GeForce cards do since Turing. Their numbers end in 50 to 90, and others' in 00."""
        return re.match(r"rtx\d0[5-9]0", self.name) is not None

    @property
    def mixed_precision(self) -> Precision | None:
        """The 16-bit type that it usually trains in. Without tensor cores there is none."""
        return self.features.mixed_precision if self.fp16_flops else None

    def tuning(self, precision: Precision) -> Tuning | None:
        """A CPU is timed in fp32, which stands for every precision."""
        return next((one for one in self.tunings if one.precision == precision or self.is_cpu), None)

    def native_flops(self, precision: Precision) -> float | None:
        """The peak FLOP/s of a unit made for `precision`, or None if it has none."""
        scales_blocks = self.fp4_flops and precision in self.features.block_formats
        return {
            "fp32": self.fp32_flops,
            "tf32": self.tf32_flops,
            "fp16": self.fp16_flops,
            "bf16": self.bf16_flops,
            "fp8": self.fp8_flops,
            "mxfp8": self.fp8_flops if scales_blocks else None,
            "nvfp4": self.fp4_flops if scales_blocks else None,
        }[precision]

    def peak_flops(self, precision: Precision) -> float:
        """The peak rate of the unit that runs this precision, which may be a wider one.

        Before Ampere, PyTorch accepts bf16 and emulates it (2.13, `torch.cuda.is_bf16_supported`), so its
        products run on the 32-bit units and not on the fp16 tensor cores.
        """
        fallback = self.bf16_flops if is_narrow(precision) else None
        return self.native_flops(precision) or fallback or self.fp32_flops

    def tensor_flops(self, precision: Precision) -> float:
        """What the tensor cores could do, which on a GeForce is twice the peak that they are held to."""
        peak = self.peak_flops(precision)
        if self.modest_fp16 is not None:
            return peak * (2 if self.modest_fp16 else 1)
        # No step from twice to once, across which a higher figure would be slower.
        return min(
            max(peak, _LEAST_TENSOR_OVER_FP32 * _SPEED_OVER_FP16[precision] * self.fp32_flops), 2 * peak
        )

    def tensor_load_flops(self, precision: Precision) -> float:
        """The 16-bit rate at which the tensor cores draw as much power as in this precision."""
        if self.modest_fp16 is not None:
            return self.peak_flops("fp16")
        return self.tensor_flops(precision) / _SPEED_OVER_FP16[precision]  # a user's figures need not agree


def gpu_names() -> list[str]:
    """The built-in names, in the order of `data/gpus.csv`."""
    return list(_rows())


@cache
def find_gpu(gpu: str | Datasheet) -> Gpu:
    """The built-in GPU of this name, or one made from a user's datasheet."""
    if isinstance(gpu, Datasheet):
        return _from_datasheet(gpu)
    match gpus_called(gpu):
        case [name]:
            return _from_row(_rows()[name])
        case []:
            alike = gpus_like(gpu)
            hint = f"did you mean {' or '.join(alike)}?" if alike else _spelling_hint(gpu)
            raise ScenarioError(Problem("cluster.gpu", f"unknown GPU {gpu!r}; {hint}"))
        case names:
            raise ScenarioError(
                Problem("cluster.gpu", f"{gpu!r} is several GPUs; choose {' or '.join(names)}")
            )


def gpus_called(name: str) -> list[str]:
    """The built-in GPUs that a name such as `V100`, `RTX 4090` or `NVIDIA A100-SXM4-80GB` may mean."""
    words = " ".join(re.findall(r"[a-z0-9]+", name.lower()))
    if exact := [known for known in _rows() if letters(known) == letters(name)]:
        return exact
    if known := _other_names().get(letters(_BRANDS.sub("", words))):
        return [known]
    # Drivers call the H100 module by its memory, which the card lacks, and only Maxwell's Titan X a GTX.
    words = re.sub(r"\bhbm3\b", "sxm", words).replace("gtx titan", "titan")
    variants = [
        known
        for known, row in _rows().items()
        if _family(words) in (_family(known), _family(known).removeprefix("rtx").removeprefix("gtx"))
        and all(
            form in known or not re.search("sxm|pcie|hbm", known) if form else size == row["memory_gib"]
            for size, form in _VARIANT.findall(words)
        )
    ]
    usual = _other_names().get(_family(words))
    return [usual] if usual in variants else variants


def gpus_like(name: str) -> list[str]:
    """The built-in GPUs that a name may mean, or else those of a family that one of its words names."""
    families = map(gpus_called, re.findall(r"\b[a-z]*\d+[a-z]?\b", name.lower().replace("_", " ")))
    return gpus_called(name) or next(filter(None, families), [])


def identify_gpu(name: str, memory_bytes: float | None, sms: int | None) -> str | None:
    """The built-in name of a device. A slice of a GPU, or a variant with other figures, has none."""
    words = re.findall(r"[a-z0-9]+", name.lower())
    names = called = gpus_called(name)
    if memory_bytes and sms:  # the figures vouch for a name that also holds a board's number
        parts = {"".join(words[start:end]) for end in range(len(words) + 1) for start in range(end)}
        names = [
            gpu.name
            for gpu in map(find_gpu, _rows())
            if (_family(gpu.name).removesuffix("gcd") in parts or gpu.name in called)
            and ("nvl" in gpu.name) == ("nvl" in words)  # an NVL has a module's figures, but less power
            and not ("sxm" in gpu.name and "pcie" in words)
            and gpu.sms == sms
            and math.isclose(gpu.memory_bytes, memory_bytes, rel_tol=_MEMORY_TOLERANCE)
        ]
        if len(names) > 1:  # a card says so in its name; a module may not
            names = [known for known in names if ("pcie" in known) == ("pcie" in words)]
        if len(names) > 1:  # one name is part of another, as a card's is of its Max-Q's
            names = [known for known in names if known in called]
    return names[0] if len(names) == 1 else None


def pcie_bytes_per_s(generation: int) -> float:
    """The line rate of 16 lanes, which no payload reaches."""
    return 16 * _PCIE3_LANE_BYTES_PER_S * 2.0 ** (generation - 3)


def has_modest_fp16(fp16_rate: float | None, fp32_rate: float) -> bool:
    """Whether a device's 16-bit rate is only about twice its 32-bit one, or less.

    That is vector units working on pairs (a P100) or, where there is a TF32 rate too, tensor cores that are
    held to half speed (a GeForce).
    """
    return (fp16_rate or 0.0) < 3 * fp32_rate


def typical_gpu(generation: str, has_nvlink: bool = True) -> Gpu:
    """The GPU that stands for a generation, by preference one that is sold with NVLink, or one without.

    That is the fastest, unless `data/generations.toml` names others. A generation that has none gets that of
    the nearest one before it in that file, or after it.
    """
    order = list(_generations())

    def merit(gpu: Gpu) -> tuple[bool, int, bool, bool, float]:
        age = order.index(generation) - order.index(gpu.generation)
        is_linked = not gpu.usual_interconnect.startswith("pcie")
        return (
            age >= 0,
            -abs(age),
            is_linked == has_nvlink,
            gpu.name in gpu.features.typical,
            gpu.peak_flops("fp16"),
        )

    return max(map(find_gpu, _rows()), key=merit)


@cache
def _generations() -> dict[str, GenerationFeatures]:
    text = (files("simdist.hardware") / "data" / "generations.toml").read_text(encoding="utf-8")
    return {name: GenerationFeatures(**features) for name, features in tomllib.loads(text).items()}


@cache
def _rows() -> dict[str, dict[str, str]]:
    table = (files("simdist.hardware") / "data" / "gpus.csv").read_text(encoding="utf-8")
    return {row["gpu"]: row for row in csv.DictReader(table.splitlines())}


@cache
def _other_names() -> dict[str, str]:
    """The GPU that each name in the column `also_called` means. A family's name means its usual GPU."""
    called = ((other, name) for name, row in _rows().items() for other in row["also_called"].split(";"))
    return {letters(other): name for other, name in called if other}


def _spelling_hint(name: str) -> str:
    """Names that differ in their number are other GPUs, however alike they look, and so are not offered."""
    numbers = re.findall(r"\d+", name)[:1]
    alike = [known for known in _rows() if re.findall(r"\d+", known)[:1] == numbers]
    if not numbers:
        alike = difflib.get_close_matches(name.lower(), alike, n=1)
    if len(alike) == 1:
        return f"did you mean {alike[0]}?"
    return suggest(name, alike) if alike else "see `simdist list gpus`, or give its datasheet's figures"


def _family(name: str) -> str:
    return letters(_VARIANT.sub("", _BRANDS.sub("", name)))


def _from_datasheet(sheet: Datasheet) -> Gpu:
    """A typical GPU fills the gaps. No figure's size has a say in which, or raising it could slow a job."""
    generation = sheet.generation or _usual_generation(sheet)
    has_nvlink = bool(sheet.nvlink_gbs_per_direction)
    like = typical_gpu(generation, has_nvlink)
    pcie_gen = sheet.pcie_gen or like.pcie_gen
    row = sheet.model_dump() | {
        "gpu": sheet.name,
        "generation": generation,
        "sms": sheet.sms or like.sms,
        "pcie_gen": pcie_gen,
        "interconnect": _generations()[generation].links if has_nvlink else f"pcie{pcie_gen}",
        "network": like.usual_network,
        "network_gbps": like.usual_nic_bytes_per_s * 8 / 1e9,
        "nics": like.usual_nics,
    }
    return replace(_from_row(row), modest_fp16=like.modest_fp16 or None)


def _usual_generation(sheet: Datasheet) -> Generation:
    """By the units that it lists."""
    if sheet.fp4_tflops:
        return "blackwell"
    if sheet.fp8_tflops:
        return "hopper"
    return "ampere" if sheet.fp16_tflops or sheet.tf32_tflops else "pascal"


def _from_row(row: dict[str, Any]) -> Gpu:
    def scaled(column: str, unit: float) -> float | None:
        return float(row[column]) * unit if row.get(column) else None

    has_bf16 = _generations()[row["generation"]].mixed_precision == "bf16"
    return Gpu(
        name=row["gpu"],
        generation=row["generation"],
        year=int(row["year"]) if row["year"] else None,
        memory_bytes=scaled("capacity_mib", 2**20) or float(row["memory_gib"]) * 2**30,
        memory_bytes_per_s=float(row["mem_bw_gbs"]) * 1e9,
        fp32_flops=float(row["fp32_tflops"]) * 1e12,
        tf32_flops=scaled("tf32_tflops", 1e12),
        fp16_flops=scaled("fp16_tflops", 1e12),
        bf16_flops=scaled("bf16_tflops", 1e12) or (scaled("fp16_tflops", 1e12) if has_bf16 else None),
        fp8_flops=scaled("fp8_tflops", 1e12),
        fp4_flops=scaled("fp4_tflops", 1e12),
        modest_fp16=has_modest_fp16(float(row["fp16_tflops"] or 0), float(row["fp32_tflops"])),
        sms=int(row["sms"]),
        pcie_gen=int(row["pcie_gen"]),
        nvlink_bytes_per_s=scaled("nvlink_gbs_per_direction", 1e9),
        tdp_w=scaled("tdp_w", 1),
        usual_interconnect=row["interconnect"],
        usual_gpus_per_node=int(row.get("gpus_per_node") or USUAL_GPUS_PER_NODE),
        usual_domain=int(row["domain"]) if row.get("domain") else None,
        usual_network=row["network"],
        usual_nic_bytes_per_s=float(row["network_gbps"]) * 1e9 / 8,
        usual_nics=int(row["nics"]),
    )
