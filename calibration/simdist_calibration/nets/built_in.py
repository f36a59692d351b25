"""Builds the modules that simdist's own models describe."""

from collections import OrderedDict
from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from simdist.models.cnns import CLASSES
from simdist.models.convnet import COLOURS, ConvNet
from simdist.models.layer import Architecture, Setting
from simdist.models.mlp import Mlp
from simdist.models.transformer import Transformer
from simdist.scenario.errors import refusal
from simdist_calibration.nets.convnet import convnet_layers
from simdist_calibration.nets.net import Batch, Net
from simdist_calibration.nets.transformer import predicted_tokens, transformer_layers

_Built = tuple[list[tuple[str, nn.Module]], Callable[[int], Batch]]


def built_in_net(name: str, model: Architecture, setting: Setting) -> Net:
    """On the default device. Its module is a `Sequential` of the layers that simdist gives the model."""
    model.layers(setting)  # refuses what cannot work, such as too small an image
    if isinstance(model, ConvNet):
        layers, batch = _convnet(model, setting.image_size)
    elif isinstance(model, Mlp):
        layers, batch = _mlp(model.widths)
    elif isinstance(model, Transformer) and model.shape.experts == 1 and not model.shape.own_style:
        layers, batch = _transformer(model, setting)
    else:
        cause = f"{name} has no faithful PyTorch version here; give your own as package.module:factory"
        raise refusal("MODEL", cause)
    named = OrderedDict((f"{index} {label}", layer) for index, (label, layer) in enumerate(layers))
    return Net(name, nn.Sequential(named), named, batch, _cross_entropy)


def _cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    return functional.cross_entropy(logits.flatten(0, -2).float(), targets.flatten())


def _convnet(model: ConvNet, side: int) -> _Built:
    return convnet_layers(model, side), lambda size: _labelled(size, (COLOURS, side, side), CLASSES)


def _mlp(widths: tuple[int, ...]) -> _Built:
    layers = [nn.Sequential(nn.Linear(*pair), nn.ReLU(inplace=True)) for pair in pairwise(widths)]
    del layers[-1][-1]
    return [("fc", layer) for layer in layers], lambda size: _labelled(size, widths[:1], widths[-1])


def _transformer(model: Transformer, setting: Setting) -> _Built:
    shape, seq_len = model.shape, setting.seq_len

    def batch(size: int) -> Batch:
        classes = shape.vocab if shape.lm_head else shape.hidden
        targets = torch.randint(classes, (size, predicted_tokens(shape, seq_len)))
        return Batch(torch.randint(shape.vocab, (size, seq_len)), targets)

    return transformer_layers(model, setting), batch


def _labelled(size: int, sample: tuple[int, ...], classes: int) -> Batch:
    return Batch(torch.randn(size, *sample), torch.randint(classes, (size,)))
