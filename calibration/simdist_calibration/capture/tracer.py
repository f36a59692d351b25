"""Intercepts every operator. Tensors on the GPU, and weights anywhere, are fake: shapes without data."""

import math
import threading
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch._subclasses import fake_tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from simdist.models.capture_file import CapturedOperator
from simdist.models.footprint import Part
from simdist.models.kernels import Conv
from simdist.scenario.schema import Precision
from simdist_calibration.calls import written_call
from simdist_calibration.capture.collectives import CollectiveTracer
from simdist_calibration.capture.ending import DESCRIBE, caller, refuse
from simdist_calibration.capture.recorder import MAIN_STREAM, Clock, Recorder, Storage
from simdist_calibration.capture.values import CPU, SHAPED_BY, Values, is_small
from simdist_calibration.nets.net import storage_of, tensors_in
from simdist_calibration.operators import Call, is_free, kernels_of_call, name_of, written_by

aten = torch.ops.aten

_DEVICE, _META = torch.ops.prim.device.default, torch.device("meta")
_PLAIN_TYPES = (Tensor, FakeTensor, torch.nn.Parameter)
_PRECISIONS: dict[torch.dtype, Precision] = {torch.float16: "fp16", torch.bfloat16: "bf16"}
_MOST_REAL_EMPTY, _MOST_REAL = 2**12, 2**25  # floats on the CPU; modules make their weights with `empty`
_ANSWERS = {
    "is_pinned": True,
    "record_stream": None,
    "_use_cudnn_ctc_loss": False,
    "_use_miopen_ctc_loss": False,
}
_LEAST_COPY_BYTES = 2**16  # a smaller one costs only its launch
_MOST_OPERANDS = 8


class Tracer(TorchDispatchMode):
    """Within it, what would run on a GPU goes to the recorder."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.recorder, self.values, self.fake = (
            recorder,
            Values(),
            FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False),
        )
        self.collectives = CollectiveTracer(self)
        self.modules_running = self.compiled_running = self.optimizers_running = 0
        self._storages: dict[int, Storage] = {}
        # By storage: the bytes that transfers are filling. Whoever touches them has waited for those.
        self._arriving: dict[int, dict[tuple[int, int], Clock]] = {}
        self._known: dict[tuple[Any, ...], tuple[int, bool]] = {}
        self._cards: set[int] = set()  # the indices of those in use
        self._lock = threading.RLock()
        self._classes = 0  # that the loss is over

    @property
    def in_backward(self) -> bool:
        return bool(torch._C._current_graph_task_id() >= 0)

    def __torch_dispatch__(
        self, op: OpOverload, types: Sequence[type], args: Any = (), kwargs: Any = None
    ) -> Any:
        with self._lock:
            if op is _DEVICE and isinstance(args[0], FakeTensor):
                return _META if args[0].fake_mode.in_kernel_invocation else args[0].fake_device
            return self._dispatch(op, types, args, kwargs or {})

    def follow_threads(self) -> None:
        """From now on it traces new threads too, as one that fetches batches ahead."""
        run = threading.Thread._bootstrap_inner  # type: ignore[attr-defined]

        def traced(thread: threading.Thread) -> None:
            torch._C._push_on_torch_dispatch_stack(self)
            run(thread)

        threading.Thread._bootstrap_inner = traced  # type: ignore[attr-defined]

    def _dispatch(self, op: OpOverload, types: Sequence[type], args: Any, kwargs: Mapping[str, Any]) -> Any:
        if any(one not in _PLAIN_TYPES for one in types):
            return NotImplemented  # a DTensor comes back with its local tensors
        if op.namespace in ("prim", "profiler") or torch._C._get_dispatch_mode(
            torch._C._TorchDispatchModeKey.FAKE
        ):
            return op(*args, **kwargs)  # a library is inferring shapes, which no GPU runs
        if op.overloadpacket in (aten.to, aten.item, aten.is_nonzero):  # below a DTensor, these arrive whole
            with self:
                return op.decompose(*args, **kwargs)
        if op.namespace == "c10d":
            return self.collectives.in_place(op, args, kwargs)
        name, operands = name_of(op), [*tensors_in([args, kwargs])]
        if name in _ANSWERS:
            return _ANSWERS[name]
        if kwargs.get("pin_memory"):
            kwargs = {**kwargs, "pin_memory": False}
        if not _is_fake(name, args, kwargs, operands):
            return op(*args, **kwargs)
        if not op.is_view:
            self.touch(operands)
        if (answer := self._to_the_host(op, name, args, kwargs)) is not None:
            return answer
        return self._run(op, name, args, kwargs, operands)

    def read(self, tensor: Tensor) -> Tensor:
        """Its values, for which the host waits if it is on the GPU."""
        if on_gpu(tensor):
            self.recorder.synchronize(self.recorder.clock(self.recorder.stream))
        if (
            self.recorder.phase == "forward"
            and not tensor.is_floating_point()
            and self.values.is_guessed(tensor)
        ):
            self._note_guess(is_truth=tensor.dtype == torch.bool)
        return self.values.of(tensor)

    def _note_guess(self, *, is_truth: bool) -> None:
        """Outside the model, a truth is a check for NaNs, and a count is most likely for the log."""
        if self.modules_running and not is_truth:
            self._refuse_unknown_shape("a count")
        if self.modules_running or not is_truth:
            self.recorder.warn(
                f"At {caller()} the script reads what only real weights would tell, and was given "
                f"{'False' if is_truth else 0}. If that decides how much work is done, the step is wrong."
            )

    def touch(self, tensors: Sequence[Tensor]) -> None:
        """The current stream uses these, so it has waited for any transfer that fills them."""
        for tensor in tensors if self._arriving else ():
            if isinstance(tensor, FakeTensor) and (spans := self._arriving.get(storage_of(tensor))):
                start, end = _span(tensor)
                for span in [one for one in spans if one[0] < end and start < one[1]]:
                    is_main = self.recorder.stream == MAIN_STREAM  # which may yet have to wait for it too
                    self.recorder.wait(self.recorder.stream, spans.pop(span) if is_main else spans[span])

    def expect(self, tensors: Sequence[Tensor], clock: Clock) -> None:
        """A transfer is filling these."""
        for tensor in tensors:
            self._arriving.setdefault(storage_of(tensor), {})[_span(tensor)] = clock

    def label(self, tensors: object, part: Part) -> None:
        """Says what these tensors' memory is for."""
        for tensor in tensors_in(tensors):
            local = getattr(tensor, "_local_tensor", tensor)
            if on_gpu(local) and (storage := self._storages.get(storage_of(local))):
                storage.part, storage.is_labelled = part, True

    def part_of(self, tensor: Tensor) -> Part | None:
        """None for a tensor that is not on the GPU."""
        storage = self._storages.get(storage_of(tensor)) if on_gpu(tensor) else None
        return storage.part if storage else None

    def resized(self, raw: torch.UntypedStorage) -> None:
        """FSDP frees and refills gathered weights so, without any operator."""
        if storage := self._storages.get(raw._cdata):
            storage.part = "gathered"
            self.recorder.resize(storage, raw.nbytes())

    def lifted(self, real: Tensor, device: torch.device) -> Tensor:
        """A fake tensor with these values."""
        with self.fake:
            fake = torch.empty_strided(real.shape, real.stride(), dtype=real.dtype, device=device)
        if is_small(real) and not isinstance(real, torch.nn.Parameter):
            self.values.assign(fake, real)
        return fake

    def _to_the_host(self, op: OpOverload, name: str, args: Any, kwargs: Mapping[str, Any]) -> Any:
        """The real result of an operator that hands values to the script, or else None."""
        if name == "_local_scalar_dense":
            return self.read(args[0]).item()
        if name in ("equal", "allclose"):
            return all(map(is_small, args[:2])) and op(*map(self.read, args[:2]), *args[2:], **kwargs)
        if (
            name == "_to_copy"
            and kwargs.get("device") == CPU
            and on_gpu(args[0])
            and args[0].nbytes < _LEAST_COPY_BYTES
        ):
            return op(self.read(args[0]), **kwargs)
        if name == "copy_" and not isinstance(args[0], FakeTensor) and not args[0].is_meta:
            self._note_copy(args[1], args[0], is_blocking=len(args) < 3 or not args[2])
            return args[0].copy_(self.values.of(args[1])) if self.values.knows(args[1]) else args[0]
        return None

    def _run(
        self, op: OpOverload, name: str, args: Any, kwargs: Mapping[str, Any], operands: list[Tensor]
    ) -> Any:
        if name == "index" and any(one is not None and one.dtype == torch.bool for one in args[1]):
            args = args[0], [index for one in args[1] for index in self._as_indices(one)]
        if name in SHAPED_BY and kwargs.get("output_size") is None:
            result = self._by_values(op, args, kwargs, operands)
        else:
            result = self._by_shapes(op, name, args, kwargs)
        if op.is_view:
            return result
        results, written = [*tensors_in(result)], written_by(op, args, kwargs)
        self._follow_phase(operands)
        if name in ("_log_softmax", "nll_loss_forward") and self.recorder.phase == "forward":
            self._classes = args[0].shape[-1]
        for tensor in filter(on_gpu, results + written):
            self._allocate(tensor, name, operands)
        if op.namespace == "_c10d_functional" and not is_free(op):
            self.collectives.functional(name, args, results)
        elif not is_free(op):
            self.values.follow(op, args, kwargs, results, written)
            self._record(
                Call(op, args, kwargs, result, self._is_weight, self.in_backward), operands, results + written
            )
        return result

    def _by_shapes(self, op: OpOverload, name: str, args: Any, kwargs: Mapping[str, Any]) -> Any:
        if name == "_to_copy" and not isinstance(args[0], FakeTensor) and not args[0].is_meta:
            args = self.lifted(args[0], CPU), *args[1:]  # or it would really be copied, as a constant
        try:
            with self.fake:
                return op(*args, **kwargs)
        except fake_tensor.UnsupportedOperatorException:
            refuse(
                f"{op.namespace}::{name} at {caller()} cannot run without a GPU. Give it a "
                f"torch.library.register_fake, or use other operators, or {DESCRIBE}"
            )
        except (fake_tensor.DynamicOutputShapeException, fake_tensor.DataDependentOutputException):
            self._refuse_unknown_shape(name)

    def _by_values(self, op: OpOverload, args: Any, kwargs: Mapping[str, Any], operands: list[Tensor]) -> Any:
        """For an operator whose result's shape depends on its operands' values."""
        name, deciding = name_of(op), operands[SHAPED_BY[name_of(op)]]
        if self.values.is_guessed(deciding):
            self._refuse_unknown_shape(name)
        self._note_read_choice(deciding)
        real = self.values.run(op, args, kwargs)
        result = tree_map_only(Tensor, lambda one: self.lifted(one, operands[0].device), real)
        return (
            (result[0], real[1]) if name == "_pack_padded_sequence" else result
        )  # the sizes stay on the host

    def _as_indices(self, index: Tensor | None) -> Sequence[Tensor | None]:
        if index is None or index.dtype != torch.bool:
            return [index]
        if self.values.is_guessed(index):
            self._refuse_unknown_shape("indexing by a mask")
        self._note_read_choice(index)
        return self.values.of(index).nonzero().unbind(1)

    def _note_read_choice(self, tensor: Tensor) -> None:
        self.read(tensor)
        if self.values.has_chosen:
            self.recorder.warn(
                "Where shapes depend on a router's choices, each is taken to be made equally often."
            )

    def _refuse_unknown_shape(self, name: str) -> Any:
        refuse(
            f"the shape that {name} gives at {caller()} depends on values that only real weights would tell. "
            f"Keep the shape fixed there, with torch.where or a weight of 0, or {DESCRIBE}"
        )

    def _follow_phase(self, operands: list[Tensor]) -> None:
        """What comes between a backward pass and the next forward one counts with the update."""
        recorder = self.recorder
        if self.optimizers_running:
            recorder.enter("update")
        elif self.in_backward:
            recorder.enter("recompute" if self.modules_running else "backward")
        elif self.modules_running or (torch.is_grad_enabled() and any(one.requires_grad for one in operands)):
            recorder.enter("forward")
        elif recorder.phase != "forward":
            recorder.enter("update")

    def _allocate(self, tensor: Tensor, name: str, operands: list[Tensor]) -> None:
        if tensor.layout != torch.strided:
            refuse(f"sparse tensors are not captured. Do without sparse=True, or {DESCRIBE} with sync.sparse")
        raw = tensor.untyped_storage()
        if raw.nbytes() >= _LEAST_COPY_BYTES and isinstance(tensor, FakeTensor):
            self._note_card(tensor.fake_device.index)
        if (storage := self._storages.get(raw._cdata)) is None:
            storage = self._storages[raw._cdata] = Storage(
                self._likely_part(tensor, name, operands), self.recorder.stream
            )
            weakref.finalize(raw, self._free, raw._cdata).atexit = False
        self.recorder.resize(storage, raw.nbytes())

    def _note_card(self, index: int) -> None:
        self._cards.add(index)
        if len(self._cards) > 1:
            refuse(f"one process uses several GPUs at {caller()}; {DESCRIBE}, with parallel.pipeline")

    def _likely_part(self, tensor: Tensor, name: str, operands: list[Tensor]) -> Part:
        if name == "_to_copy" and self._is_weight(operands[0]):
            return "weights"
        if self.recorder.phase == "update":
            return "optimizer"
        return "logits" if tensor.ndim > 1 and tensor.shape[-1] == self._classes else "activations"

    def _free(self, key: int) -> None:
        self._arriving.pop(key, None)
        self.recorder.resize(self._storages.pop(key), 0)

    def _is_weight(self, tensor: Tensor) -> bool:
        return self.part_of(tensor) in ("weights", "gathered")

    def _record(self, call: Call, operands: list[Tensor], made: list[Tensor]) -> None:
        name = name_of(call.op)
        if (
            name in ("_to_copy", "copy_")
            and on_gpu(operands[-1]) != on_gpu(made[0])
            and not operands[-1].is_meta
        ):
            is_blocking = not (call.kwargs.get("non_blocking") or call.args[2:3] == (True,))
            if self._note_copy(operands[-1], made[0], is_blocking=is_blocking):
                return
        if not any(map(on_gpu, made)):
            if self.optimizers_running and any(
                isinstance(one, FakeTensor) and not is_small(one) for one in made
            ):
                refuse(
                    "the optimizer steps on the CPU, which is not captured. Move the model to the GPU; or "
                    f"for offloading, {DESCRIBE} with training.offload and training.offload_weights"
                )
            return
        index, computes = self._operator(call, operands)
        self.recorder.run(index, computes=computes)

    def _note_copy(self, source: Tensor, target: Tensor, *, is_blocking: bool) -> bool:
        """Whether it is large enough to be a transfer."""
        recorder, outward = self.recorder, on_gpu(source)
        if is_large := on_gpu(target) != outward and target.nbytes >= _LEAST_COPY_BYTES:
            op = "to_host" if outward else "from_host"
            cause = "model_traffic" if outward or self.in_backward or self.modules_running else "input"
            recorder.wait(
                recorder.stream, recorder.transfer(op, op=op, size_bytes=target.nbytes, cause=cause)
            )
        if is_blocking and on_gpu(target) != outward:
            recorder.synchronize(recorder.clock(recorder.stream))
        return is_large

    def _operator(self, call: Call, operands: list[Tensor]) -> tuple[int, bool]:
        """Its number among the capture's operators, and whether it does arithmetic."""
        kernels, doubt = kernels_of_call(call)
        computes = any(kernel.flops for kernel in kernels)
        if is_fused := self.compiled_running and not computes:
            doubt = "memory-bound operators that torch.compile would fuse"
        shapes = tuple((one.dtype, one.shape) for one in operands[:_MOST_OPERANDS])
        is_convolution = any(isinstance(kernel, Conv) for kernel in kernels)
        precision = _precision(operands, is_convolution) if computes else "fp32"
        channels_last = is_convolution and operands[0].ndim == 4 and not operands[0].is_contiguous()
        strides = tuple(one.stride() for one in operands[:_MOST_OPERANDS])
        key = call.op, shapes, strides, *kernels, doubt, precision, channels_last
        if key not in self._known:
            operator = CapturedOperator(
                name=f"{call.op.namespace}::{name_of(call.op)}",
                operands=tuple((str(kind).removeprefix("torch."), tuple(shape)) for kind, shape in shapes),
                precision=precision,
                channels_last=channels_last,
                kernels=tuple(kernels),
                doubt=doubt,
                call="" if is_fused else written_call(call.op, call.args, call.kwargs),
            )
            self._known[key] = self.recorder.number(operator), computes
        return self._known[key]


def on_gpu(tensor: Tensor) -> bool:
    """Whether it is a fake tensor on the fake GPU."""
    return isinstance(tensor, FakeTensor) and tensor.fake_device.type == "cuda"


def _span(tensor: Tensor) -> tuple[int, int]:
    """The first byte of its storage that it covers, and the one after its last."""
    start, size = int(tensor.storage_offset()), tensor.element_size()
    reach = sum((length - 1) * step for length, step in zip(tensor.shape, tensor.stride(), strict=True))
    return start * size, (start + reach + 1) * size


def _is_fake(name: str, args: Sequence[Any], kwargs: Mapping[str, Any], operands: list[Tensor]) -> bool:
    """Whether the result is on the GPU, follows from a fake tensor, or is too large to be worth making."""
    device = kwargs.get("device")
    if any(isinstance(one, FakeTensor) for one in operands) or (device is not None and device.type == "cuda"):
        return True
    if operands:  # as when a model that was built on the meta device is given room
        return operands[0].is_meta and device == CPU and operands[0].numel() > _MOST_REAL_EMPTY
    shape = args[0] if args and isinstance(args[0], list | tuple) else ()
    is_float = (kwargs.get("dtype") or torch.float32).is_floating_point
    most = _MOST_REAL_EMPTY if name.startswith("empty") else _MOST_REAL
    return is_float and math.prod(shape) > most and (device is None or device.type != "meta")


def _precision(operands: list[Tensor], is_convolution: bool) -> Precision:
    kind = min(
        (one.dtype for one in operands if one.is_floating_point()),
        key=lambda one: one.itemsize,
        default=torch.float32,
    )
    if kind.itemsize == 1:
        return "fp8"
    backends: Any = torch.backends
    backend = backends.cudnn.conv if is_convolution else backends.cuda.matmul
    return _PRECISIONS.get(kind, "tf32" if backend.fp32_precision == "tf32" else "fp32")
