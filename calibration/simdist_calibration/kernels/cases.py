"""The shapes to time, as real PyTorch calls, each beside the kernels by which simdist describes it."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from simdist.models.convnet import ADD, NORM, RELU
from simdist.models.fully_connected import Mlp
from simdist.models.kernels import Attention, Conv, Dequantize, Kernel, Matmul, Pointwise
from simdist.models.layer import QUANTIZED_BYTES, LayerConfig, kernels_of
from simdist.scenario.schema import AttentionKernel, Precision, is_32_bit
from simdist_calibration.device import Cuda, DeviceUnderTest
from simdist_calibration.timing import Work

Family = Literal[
    "stream", "sweep", "launches", "product", "grouped", "convolution", "attention", "dequantize"
]
Random = Callable[..., Tensor]  # makes a tensor of the given sizes

TINY_WIDTH, TINY_LAYERS = 16, 24

_TYPES = {"fp32": torch.float32, "tf32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


@dataclass(frozen=True)
class Shapes:
    linears: tuple[tuple[int, int, int], ...]  # tokens, inputs, outputs; each makes three products
    batched: tuple[tuple[int, int, int, int], ...]  # m, n, k, batch
    convolutions: tuple[tuple[int, ...], ...]  # batch, channels, filters, side, window, stride
    attentions: tuple[tuple[int, int, int, int, bool], ...]  # batch, heads, tokens, head width, causal
    sweep_values: tuple[int, ...]  # of the tensors that memory-bound kernels pass over
    stream_bytes: int  # of a tensor far larger than any cache
    weight: tuple[int, int]  # an optimizer updates a dozen of these, and their biases
    experts: tuple[tuple[int, int, int, int], ...]  # tokens of each, outputs, inputs, and how many
    quantized: tuple[tuple[int, int], ...]  # matrices of 4-bit weights

    def halved(self) -> "Shapes":
        """Every other shape of each family, for a quick run."""
        families = "linears", "batched", "convolutions", "attentions", "sweep_values", "experts"
        return replace(self, **{name: getattr(self, name)[::2] for name in families})


ON_A_GPU = Shapes(
    linears=(
        (256, 1024, 1024),
        (64, 4096, 4096),
        (4096, 768, 3072),
        (2048, 1280, 5008),
        (8192, 4096, 4096),
        (16384, 1024, 256),
        (4096, 4096, 14336),
    ),
    batched=((512, 512, 64, 192), (512, 64, 512, 192), (2048, 128, 2048, 32), (197, 197, 64, 384)),
    convolutions=(
        (64, 3, 64, 224, 7, 2),
        (64, 64, 256, 56, 1, 1),
        (64, 64, 64, 56, 3, 1),
        (64, 128, 128, 56, 3, 2),
        (64, 1024, 256, 14, 1, 1),
        (32, 256, 256, 56, 3, 1),
        (64, 512, 512, 7, 3, 1),
        (64, 48, 64, 35, 5, 1),
        (64, 512, 1024, 28, 1, 2),
        (8, 256, 256, 14, 3, 1),
    ),
    attentions=(
        (16, 16, 512, 64, False),
        (8, 12, 1024, 64, True),
        (2, 32, 4096, 128, True),
        (1, 8, 2048, 128, True),
        (1, 8, 8192, 128, True),
    ),
    sweep_values=(2**12, 2**16, 2**20, 2**23, 2**25),
    stream_bytes=2**28,
    weight=(2048, 2048),
    experts=((1024, 14336, 4096, 4), (256, 1536, 2048, 64), (512, 2048, 768, 32), (2048, 2880, 2880, 8)),
    quantized=((1024, 4096), (4096, 4096), (14336, 4096), (8192, 8192)),
)

ON_A_CPU = Shapes(
    linears=(
        (32, 128, 128),
        (16, 1536, 1536),
        (96, 768, 1280),
        (384, 192, 768),
        (1536, 320, 320),
        (192, 2560, 1280),
        (768, 640, 2560),
        (3072, 96, 384),
        (640, 384, 4000),
    ),
    batched=((96, 96, 48, 48), (96, 48, 96, 48), (384, 384, 64, 12), (384, 64, 384, 12), (24, 24, 24, 192)),
    convolutions=(
        (12, 3, 48, 48, 3, 1),
        (12, 48, 48, 48, 3, 1),
        (12, 48, 96, 24, 3, 2),
        (24, 96, 96, 12, 3, 1),
        (6, 64, 256, 40, 1, 1),
        (6, 384, 384, 6, 3, 1),
        (24, 24, 24, 24, 3, 1),
        (4, 3, 64, 160, 7, 2),
        (6, 192, 192, 20, 3, 1),
        (6, 768, 192, 10, 1, 1),
        (2, 16, 16, 8, 3, 1),
        (6, 192, 384, 20, 1, 2),
    ),
    attentions=(
        (12, 4, 96, 48, False),
        (2, 6, 384, 64, True),
        (1, 2, 1536, 64, True),
        (6, 6, 192, 32, True),
        (2, 4, 256, 128, False),
    ),
    sweep_values=(2**12, 2**15, 2**17, 2**19, 2**21),
    stream_bytes=2**25,
    weight=(512, 1024),
    experts=((96, 640, 256, 4), (24, 192, 320, 16), (48, 320, 96, 8)),
    quantized=((128, 512), (512, 512), (1536, 512), (1024, 1024)),
)


@dataclass(frozen=True)
class KernelCase:
    family: Family
    precision: Precision
    shape: str
    kernels: tuple[Kernel, ...]
    values: float  # in the tensors that one call reads; infinite where a single copy will do
    make: Callable[[Random], Work]
    attention: AttentionKernel = "flash2"
    channels_last: bool = False

    @property
    def setup(self) -> tuple[Precision, AttentionKernel, bool]:
        """The arguments of the `KernelTimer` that times it, after the GPU."""
        return self.precision, self.attention, self.channels_last

    @property
    def size_bytes(self) -> float:
        return self.values * _type(self.precision).itemsize

    def work(self, device: DeviceUnderTest) -> Work:
        """The call, on new random data. Zeros would draw less power, and so run at a higher clock."""
        return self.make(partial(torch.randn, dtype=_type(self.precision), device=device.torch_device))


def cases_for(device: DeviceUnderTest, shapes: Shapes) -> Iterator[KernelCase]:
    """Every kernel to time on `device`, in each precision that it has."""
    yield from (_stream(values) for values in (*shapes.sweep_values, shapes.stream_bytes // 4))
    yield _launches()
    for values in shapes.sweep_values:
        yield from _sweeps(values)
    usual = usual_precision(device)
    if find_spec("bitsandbytes"):
        yield from (_dequantizing(*sizes, usual) for sizes in shapes.quantized)
    # A run that is cut short lacks the last. A GPU that is not listed cannot do without fp32.
    for precision in dict.fromkeys((usual, *device.precisions)):
        yield from _products(shapes, precision, _fp8_type(device))
        if precision == usual and hasattr(torch, "_grouped_mm"):
            yield from (case for sizes in shapes.experts for case in _grouped(*sizes, precision))
        if precision != "fp8":  # everything else then runs in bf16
            yield from _convolutions(shapes, precision)
            yield from _attentions(shapes, precision, device)


def lacking() -> Iterator[str]:
    """The families that this Python's packages cannot run, each with the reason."""
    if not find_spec("bitsandbytes"):
        yield "dequantizing: bitsandbytes is not installed"
    if not hasattr(torch, "_grouped_mm"):
        yield f"grouped products: torch {torch.__version__} has none"


def usual_precision(device: DeviceUnderTest) -> Precision:
    """That in which transformers are trained on `device`."""
    wanted: tuple[Precision, ...] = "bf16", "fp16", "fp32"
    return next(one for one in wanted if one in device.precisions)


@contextmanager
def computing_in(precision: Precision) -> Iterator[None]:
    """Lets cuDNN search for its fastest algorithm, and keeps fp32 and TF32 apart."""
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    before = matmul.allow_tf32, cudnn.allow_tf32, cudnn.benchmark
    matmul.allow_tf32, cudnn.allow_tf32, cudnn.benchmark = precision == "tf32", precision == "tf32", True
    try:
        yield
    finally:
        matmul.allow_tf32, cudnn.allow_tf32, cudnn.benchmark = before


def _type(precision: Precision) -> torch.dtype:
    return _TYPES.get(precision, torch.bfloat16)


def _fp8_type(device: DeviceUnderTest) -> torch.dtype:
    """An MI300 has a format of its own (torch 2.13: testing/_internal/common_device_type.py)."""
    is_mi300 = isinstance(device, Cuda) and device.amd_architecture.startswith("gfx94")
    return torch.float8_e4m3fnuz if is_mi300 else torch.float8_e4m3fn


def _stream(values: int) -> KernelCase:
    def make(random: Random) -> Work:
        return partial(torch.add, random(values), random(values), out=random(values))

    return KernelCase("stream", "fp32", f"add, {values} values", (Pointwise(12 * values),), 3 * values, make)


def _launches() -> KernelCase:
    """Both passes of a net so small that all its time is the host's."""
    layers = Mlp((TINY_WIDTH,) * (TINY_LAYERS + 1)).layers(LayerConfig(TINY_WIDTH, value_bytes=4))
    kernels = tuple(kernel for layer in layers for kernel in kernels_of(layer.forward + layer.backward))

    def make(random: Random) -> Work:
        batch, width = random(TINY_WIDTH, TINY_WIDTH), TINY_WIDTH
        pairs = ((torch.nn.Linear(width, width), torch.nn.ReLU()) for _ in range(TINY_LAYERS))
        net = torch.nn.Sequential(*(module for pair in pairs for module in pair)).to(batch.device)
        weights = list(net.parameters())
        return lambda: torch.autograd.grad(net(batch), weights, batch)

    return KernelCase(
        "launches", "fp32", f"{TINY_LAYERS} layers of {TINY_WIDTH} units", kernels, math.inf, make
    )


def _sweeps(values: int) -> Iterator[KernelCase]:
    """Both passes of what lies between the products, with the traffic that simdist's models count for it."""

    def residual_block(random: Random) -> Work:
        maps, scale, shift = (
            random(*s).requires_grad_() for s in ((values // 2**12 or 1, 16, 16, 16), (16,), (16,))
        )
        skip, gradient = random(*maps.shape), random(*maps.shape)

        def forward() -> Tensor:
            return functional.batch_norm(maps, None, None, scale, shift, training=True).add_(skip).relu_()

        return lambda: torch.autograd.grad(forward(), (maps, scale, shift), gradient)

    def transformer_block(random: Random) -> Work:
        rows, scale, shift = (random(*s).requires_grad_() for s in ((values // 256, 256), (256,), (256,)))
        gradient = random(*rows.shape)

        def forward() -> Tensor:
            return rows + functional.gelu(functional.layer_norm(rows, (256,), scale, shift))

        return lambda: torch.autograd.grad(forward(), (rows, scale, shift), gradient)

    def scores(random: Random) -> Work:
        rows = random(values // 256, 256).requires_grad_()
        mask, gradient = random(256), random(*rows.shape)
        return lambda: torch.autograd.grad((rows * 0.125 + mask).softmax(-1), rows, gradient)

    in_residual = [operation.eager for operation in (NORM, ADD, RELU)]
    residual = sum(s.forward + s.backward for s in in_residual), sum(sum(s.launches) for s in in_residual)
    for name, make, (passes, launches) in (
        ("batch norm, add, ReLU", residual_block, residual),
        ("layer norm, GELU, add", transformer_block, (18, 7)),
        ("scale, mask, softmax", scores, (11, 4)),
    ):
        kernel = Pointwise(4 * values * passes, launches)
        yield KernelCase("sweep", "fp32", f"{name}, {values} values", (kernel,), 4 * values, make)


def _products(shapes: Shapes, precision: Precision, fp8_type: torch.dtype) -> Iterator[KernelCase]:
    for tokens, inputs, outputs in shapes.linears:
        forward = Matmul(tokens, outputs, inputs, quantized=True)
        yield _product(forward, precision, "NT", fp8_type)
        yield _product(forward.input_gradient(), precision, "NN", fp8_type)
        yield _product(forward.operand_gradient(), precision, "TN", fp8_type)
    if precision != "fp8":
        yield from (_product(Matmul(*sizes), precision, "NT", fp8_type) for sizes in shapes.batched)


def _product(product: Matmul, precision: Precision, layout: str, fp8_type: torch.dtype) -> KernelCase:
    """`layout` says which operands are transposed, as they are in that pass of a linear layer."""
    m, n, k, batch = product.m, product.n, product.k, product.batch
    leading = (batch,) if batch > 1 else ()

    def make(random: Random) -> Work:
        left = random(*leading, k, m).mT if layout[0] == "T" else random(*leading, m, k)
        right = random(*leading, n, k).mT if layout[1] == "T" else random(*leading, k, n)
        return partial(torch.matmul, left, right)

    def make_quantized(random: Random) -> Work:
        """The 8-bit routine has one layout. The model counts the cast of the activations with the product."""
        left, right = random(m, k), random(n, k).to(fp8_type).mT
        one = torch.ones((), device=left.device)
        return lambda: torch._scaled_mm(left.to(right.dtype), right, one, one, out_dtype=left.dtype)

    shape = f"m={m} n={n} k={k} batch={batch} {'NT' if precision == 'fp8' else layout}"
    values = batch * (m + n) * k
    return KernelCase(
        "product", precision, shape, (product,), values, make_quantized if precision == "fp8" else make
    )


def _grouped(
    tokens: int, outputs: int, inputs: int, experts: int, precision: Precision
) -> Iterator[KernelCase]:
    """The experts' three products, as transformers calls them, with the tokens divided evenly."""
    forward, rows = Matmul(tokens, outputs, inputs, experts, quantized=True), experts * tokens

    def make(direction: str, random: Random) -> Work:
        given, gradient, weights = (
            random(rows, inputs),
            random(rows, outputs),
            random(experts, outputs, inputs),
        )
        ends = torch.arange(tokens, rows + 1, tokens, dtype=torch.int32, device=given.device)
        operands = {
            "forward": (given, weights.mT),
            "input": (gradient, weights),
            "weights": (gradient.mT, given),
        }
        return partial(torch._grouped_mm, *operands[direction], ends)

    products = {"forward": forward, "input": forward.input_gradient(), "weights": forward.operand_gradient()}
    for direction, one in products.items():
        shape = f"{direction} m={one.m} n={one.n} k={one.k} groups={experts}"
        yield KernelCase(
            "grouped", precision, shape, (one,), experts * (one.m + one.n) * one.k, partial(make, direction)
        )


def _dequantizing(rows: int, columns: int, precision: Precision) -> KernelCase:
    """As QLoRA stores a matrix: in NF4, with its scales quantized too (bitsandbytes 0.51: functional.py)."""

    def make(random: Random) -> Work:
        library = import_module("bitsandbytes.functional")
        packed = library.quantize_4bit(random(rows, columns), quant_type="nf4", compress_statistics=True)
        return partial(library.dequantize_4bit, *packed)

    kernel = Dequantize(rows * columns * (QUANTIZED_BYTES["nf4"] + _type(precision).itemsize), launches=3)
    return KernelCase("dequantize", precision, f"nf4, {rows} × {columns}", (kernel,), rows * columns, make)


def _convolutions(shapes: Shapes, precision: Precision) -> Iterator[KernelCase]:
    for index, (batch, channels, filters, side, window, stride) in enumerate(shapes.convolutions):
        forward = Conv(batch, channels, filters, (side, side), (window, window), stride, (window // 2,) * 2)
        # Tensor cores want channels last. The rest of the shapes show what transposing costs.
        channels_last = precision != "fp32" and index % 3 != 2
        yield _convolution(forward, precision, channels_last)
        yield _convolution(replace(forward, direction="weights"), precision, channels_last)
        if channels > 3:  # an image needs no gradient
            yield _convolution(replace(forward, direction="input"), precision, channels_last)


def _convolution(conv: Conv, precision: Precision, channels_last: bool) -> KernelCase:
    layout = torch.channels_last if channels_last else torch.contiguous_format
    sizes = [
        torch.Size((conv.batch, conv.channels, *conv.image)),
        torch.Size((conv.filters, conv.channels, *conv.window)),
        torch.Size((conv.batch, conv.filters, *conv.output)),
    ]

    def make(random: Random) -> Work:
        maps, filters, gradient = (random(*size).contiguous(memory_format=layout) for size in sizes)
        if conv.direction == "forward":
            return partial(functional.conv2d, maps, filters, None, conv.stride, conv.padding)
        geometry = [conv.stride] * 2, conv.padding, [1, 1], False, [0, 0], 1
        wanted = [conv.direction == "input", conv.direction == "weights", False]
        return partial(torch.ops.aten.convolution_backward, gradient, maps, filters, None, *geometry, wanted)

    shape = (
        f"{conv.direction} n={conv.batch} c={conv.channels} k={conv.filters} side={conv.image[0]} "
        f"window={conv.window[0]} stride={conv.stride} {'NHWC' if channels_last else 'NCHW'}"
    )
    values = sum(size.numel() for size in sizes)
    return KernelCase("convolution", precision, shape, (conv,), values, make, channels_last=channels_last)


def _attentions(shapes: Shapes, precision: Precision, device: DeviceUnderTest) -> Iterator[KernelCase]:
    for kernel, backend in _attention_backends(precision, device).items():
        for batch, heads, tokens, width, causal in shapes.attentions:
            forward = Attention(batch, heads, heads, tokens, tokens, width, causal)
            yield _attention(forward, precision, kernel, backend)
            yield _attention(replace(forward, backward=True), precision, kernel, backend)


def _attention_backends(precision: Precision, device: DeviceUnderTest) -> dict[AttentionKernel, SDPBackend]:
    """PyTorch's fused kernels, by the name of the one in simdist that each stands for."""
    if not isinstance(device, Cuda):
        return {"flash2": SDPBackend.FLASH_ATTENTION}
    if is_32_bit(precision) or device.capability < (8, 0):
        return {"flash2": SDPBackend.EFFICIENT_ATTENTION}
    if device.capability < (9, 0) or device.amd_architecture:  # cuDNN is NVIDIA's
        return {"flash2": SDPBackend.FLASH_ATTENTION}
    return {"flash2": SDPBackend.FLASH_ATTENTION, "flash3": SDPBackend.CUDNN_ATTENTION}


def _attention(
    call: Attention, precision: Precision, kernel: AttentionKernel, backend: SDPBackend
) -> KernelCase:
    size = torch.Size((call.batch, call.heads, call.queries, call.head_dim))

    def make(random: Random) -> Work:
        query, key, value = (random(*size).requires_grad_() for _ in range(3))

        def forward() -> Tensor:
            with sdpa_kernel(backend):
                return functional.scaled_dot_product_attention(query, key, value, is_causal=call.causal)

        if not call.backward:
            return forward
        return partial(torch.autograd.grad, forward(), (query, key, value), random(*size), retain_graph=True)

    shape = (
        f"{'backward' if call.backward else 'forward'} batch={call.batch} heads={call.heads} "
        f"tokens={call.queries} width={call.head_dim}{' causal' * call.causal} {backend.name.lower()}"
    )
    return KernelCase("attention", precision, shape, (call,), 4 * size.numel(), make, attention=kernel)
