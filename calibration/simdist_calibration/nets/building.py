"""From a name, a scenario or a user's `package.module:factory` to a net on a device."""

import importlib.util
import sys
import traceback
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from simdist.errors import refusal
from simdist.job.model import find_model
from simdist.models.layer import LayerConfig
from simdist.scenario.schema import Model, Precision, Training
from simdist_calibration.device import DeviceUnderTest
from simdist_calibration.nets.built_in import built_in_net
from simdist_calibration.nets.net import Batch, Net, tensors_in

CONTRACT = "(module, inputs), where inputs(batch_size) makes the arguments of one forward pass"
_CONTAINERS = nn.Sequential, nn.ModuleList, nn.ModuleDict


def described_net(model: Model, training: Training, place: torch.device, precision: Precision) -> Net:
    """The net that a scenario's `model` and `training` blocks describe."""
    model, architecture = find_model(model)
    config = LayerConfig(
        micro_batch=1,
        image_size=training.image_size or architecture.training_defaults.image_size or 0,
        seq_len=training.seq_len or architecture.training_defaults.seq_len or 0,
    )
    with place:
        net = built_in_net(model.name or type(architecture).__name__.lower(), architecture, config)
    return replace(net, precision=precision)


def own_net(factory: str, place: torch.device, precision: Precision) -> Net:
    """The net from a user's `package.module:factory`. Raises `ScenarioError` if it breaks the `CONTRACT`."""
    with place:
        net = _factory_net(factory)
    net.module.to(place).train()

    def batch(size: int) -> Batch:
        moved: Batch = tree_map_only(torch.Tensor, lambda tensor: tensor.to(place), net.batch(size))
        return moved

    return replace(net, batch=batch, precision=precision)


def factory_files(name: str) -> list[Path]:
    """The file of the factory's module, if there is one."""
    _import_from_here()
    try:
        spec = importlib.util.find_spec(name.partition(":")[0])
    except (ImportError, ValueError):  # building the net will say why
        return []
    return [Path(spec.origin)] if spec and spec.origin else []


def set_math(precision: Precision, device: DeviceUnderTest) -> None:
    """Lets PyTorch use TF32 unless `precision` is fp32. Refuses a precision that the device lacks."""
    if precision not in device.precisions:
        cause = f"{device.name} has no {precision} units; it has {', '.join(device.precisions)}"
        raise refusal("--precision", cause)
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = precision != "fp32"
    torch.backends.cudnn.benchmark = True


def _factory_net(name: str) -> Net:
    """On the default device, unless the factory chooses another."""
    match _call(name, _find(name)):
        case (nn.Module() as module, inputs) if callable(inputs):
            if not any(parameter.requires_grad for parameter in module.parameters()):
                raise refusal("MODEL", f"the module from {name} has no parameters to train")
            return Net(
                name, module, _find_layers(module), lambda size: Batch(_call(name, inputs, size)), _loss
            )
        case (nn.Module(), inputs):
            raise refusal(
                "MODEL", f"{name}'s second value is a {type(inputs).__name__}; it must return {CONTRACT}"
            )
        case other:
            raise refusal("MODEL", f"{name} returned {type(other).__name__}; it must return {CONTRACT}")


def _find_layers(root: nn.Module) -> dict[str, nn.Module]:
    """The root's children, opening containers and any module that holds most of the parameters."""
    half = _parameters(root) / 2

    def opened(prefix: str, module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
        for name, child in module.named_children():
            if any(True for _ in child.children()) and (
                isinstance(child, _CONTAINERS) or _parameters(child) > half
            ):
                yield from opened(f"{prefix}{name}.", child)
            else:
                yield prefix + name, child

    names = {layer: name for name, layer in opened("", root)}  # a shared module gets one name
    return {name: layer for layer, name in names.items()}


def _parameters(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _call(name: str, function: Callable[..., Any], *arguments: object) -> Any:
    """A fault in the user's code is shown by its own last line. Callers handle PyTorch's errors."""
    try:
        return function(*arguments)
    except (RuntimeError, MemoryError):
        raise
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        raise refusal("MODEL", f"{name} failed at {frame.filename}:{frame.lineno}: {error!r}") from None


def _import_from_here() -> None:
    if str(Path.cwd()) not in sys.path:  # as `python -m` would have it
        sys.path.insert(0, str(Path.cwd()))


def _find(name: str) -> Callable[[], Any]:
    module, _, function = name.partition(":")
    _import_from_here()
    try:
        factory: Callable[[], Any] | None = getattr(importlib.import_module(module), function, None)
    except (ImportError, ValueError, TypeError) as error:
        raise refusal("MODEL", f"cannot import {module!r} (name it as in `my.nets:small`): {error}") from None
    if not callable(factory):
        raise refusal("MODEL", f"{module} has no function {function!r}")
    return factory


def _loss(output: object, _targets: None) -> Tensor:
    """The module's own, if it returns a scalar; otherwise the mean of all its outputs."""
    outputs = [tensor for tensor in tensors_in(output) if tensor.requires_grad]
    if not outputs:
        raise refusal("MODEL", "the module returns no tensor that has a gradient")
    first, *others = [tensor for tensor in outputs if tensor.ndim == 0][:1] or [one.mean() for one in outputs]
    return sum(others, first)
