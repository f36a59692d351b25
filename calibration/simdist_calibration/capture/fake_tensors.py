"""What scripts do to tensors and modules that a fake tensor would not stand, such as moving them."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor
from torch.distributed.tensor import DTensor
from torch.utils.data import DataLoader

from simdist_calibration.capture.tracer import Tracer


def accommodate_fake_tensors(tracer: Tracer) -> None:
    """Patches PyTorch's classes for the rest of the process."""
    resize, make_loader = torch.UntypedStorage.resize_, DataLoader.__init__
    data: Any = torch._C.TensorBase.data

    def resize_storage(storage: torch.UntypedStorage, size: int) -> Any:
        result = resize(storage, size)
        tracer.resized(storage)
        return result

    def set_data(tensor: Tensor, new: Tensor) -> None:
        """`p.data = p.to(device)` would leave a fake tensor on its old device."""
        if isinstance(new, FakeTensor) and (
            not isinstance(tensor, FakeTensor) or tensor.device != new.device
        ):
            _swap(
                tensor,
                nn.Parameter(new, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else new.detach(),
            )
        else:
            data.__set__(tensor, new)

    def values(tensor: Tensor) -> Tensor:
        with torch._C._DisableTorchDispatch():
            return tracer.read(tensor)

    @functools.wraps(make_loader)
    def load_in_process(loader: Any, *args: Any, **kwargs: Any) -> None:
        """The tracer does not reach workers, and nothing can be pinned."""
        make_loader(loader, *args, **kwargs)
        vars(loader).update(
            num_workers=0, pin_memory=False, persistent_workers=False, prefetch_factor=None, timeout=0
        )

    patches: dict[type, dict[str, object]] = {
        torch.UntypedStorage: {"resize_": resize_storage},
        nn.Module: {"_apply": _apply},
        DataLoader: {"__init__": load_in_process},
        Tensor: {
            "data": property(data.__get__, set_data),
            "pin_memory": lambda tensor, *_, **__: tensor,
            "record_stream": lambda *_: None,
        },
        FakeTensor: {
            # Libraries tell tensors apart by their addresses, which would all be 0.
            "data_ptr": lambda one: (
                (one.untyped_storage()._cdata << 16) + one.storage_offset() * one.element_size()
            ),
            "tolist": lambda one: values(one).tolist(),
            "numpy": lambda one, **options: values(one).numpy(**options),
            "__format__": lambda one, spec: format(one.item(), spec) if one.ndim == 0 else repr(one),
        },
    }
    for owner, members in patches.items():
        for name, member in members.items():
            setattr(owner, name, member)
    _allow_typed_constructors()


def _allow_typed_constructors() -> None:
    """Older scripts call `torch.cuda.FloatTensor`, and pass it to `type`."""

    class Typed(NamedTuple):
        on_cpu: Any

        def __call__(self, *args: Any, **kwargs: Any) -> Any:
            return self.on_cpu(*args, **kwargs).cuda()

    def convert(tensor: Tensor, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
        if isinstance(dtype, Typed):
            return tensor.to("cuda", dtype.on_cpu.dtype)
        return torch._C.TensorBase.type(tensor, dtype, *args, **kwargs)

    kinds = ("Float", "Half", "BFloat16", "Double", "Long", "Int", "Byte", "Bool")
    vars(torch.cuda).update({f"{kind}Tensor": Typed(getattr(torch, f"{kind}Tensor")) for kind in kinds})
    Tensor.type = convert  # type: ignore[method-assign, assignment]


def _apply(module: nn.Module, convert: Callable[[Tensor], Tensor], recurse: bool = True) -> nn.Module:
    """As in `Module.to`, each parameter stays the object that it was, for optimizers and tied weights."""
    for child in module.children() if recurse else ():
        child._apply(convert)  # type: ignore[no-untyped-call]
    for parameter in module._parameters.values():
        if parameter is not None:
            with torch.no_grad():
                converted = convert(parameter)
            if converted is not parameter:
                _swap(parameter, nn.Parameter(converted, parameter.requires_grad))
    module._buffers.update({name: convert(one) for name, one in module._buffers.items() if one is not None})
    return module


def _swap(old: Any, new: Any) -> None:
    """`torch.utils.swap_tensors` refuses tensors to which fake mode has weak references."""
    old.__class__, new.__class__ = new.__class__, old.__class__
    old.__dict__, new.__dict__ = old.__dict__ | new.__dict__, old.__dict__
    if isinstance(old, DTensor):
        for slot in ("_local_tensor", "_spec"):
            mine, other = getattr(old, slot), getattr(new, slot)
            setattr(old, slot, other)
            setattr(new, slot, mine)
    torch._C._swap_tensor_impl(old, new)
