"""From a name or a scenario to a net on a device."""

from dataclasses import replace

import torch
from torch.utils._pytree import tree_map_only

from simdist.job.model import find_model
from simdist.models.layer import Setting
from simdist.scenario.errors import refusal
from simdist.scenario.schema import Model, Precision, Training
from simdist_calibration.device import Device
from simdist_calibration.nets.built_in import built_in_net
from simdist_calibration.nets.factory import factory_net
from simdist_calibration.nets.net import Batch, Net


def described_net(model: Model, training: Training, place: torch.device, precision: Precision) -> Net:
    """The net that a scenario's `model` and `training` blocks describe."""
    model, architecture = find_model(model)
    setting = Setting(
        micro_batch=1,
        image_size=training.image_size or architecture.habits.image_size or 0,
        seq_len=training.seq_len or architecture.habits.seq_len or 0,
    )
    with place:
        net = built_in_net(model.name or type(architecture).__name__.lower(), architecture, setting)
    return replace(net, precision=precision)


def own_net(factory: str, place: torch.device, precision: Precision) -> Net:
    with place:
        net = factory_net(factory)
    net.module.to(place).train()

    def batch(size: int) -> Batch:
        moved: Batch = tree_map_only(torch.Tensor, lambda tensor: tensor.to(place), net.batch(size))
        return moved

    return replace(net, batch=batch, precision=precision)


def set_math(precision: Precision, device: Device) -> None:
    """As a training script would. Left alone, cuDNN takes fp32 to mean tf32."""
    if precision not in device.precisions:
        cause = f"{device.name} has no {precision} units; it has {', '.join(device.precisions)}"
        raise refusal("--precision", cause)
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = precision != "fp32"
    torch.backends.cudnn.benchmark = True
