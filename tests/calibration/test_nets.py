"""The modules built from simdist's descriptions, and their captured shapes, against those descriptions."""

from dataclasses import replace

import pytest

from simdist.models.catalog import MODELS
from simdist.models.kernels import Attention
from simdist.models.layer import LayerConfig

torch = pytest.importorskip("torch")
built_in_net = pytest.importorskip("simdist_calibration.nets.built_in").built_in_net
capture = pytest.importorskip("simdist_calibration.profiling.shapes").capture


def captured(name, batch=4):
    model = MODELS[name]
    sizes = {
        "image_size": model.training_defaults.image_size or 0,
        "seq_len": model.training_defaults.seq_len or 0,
    }
    config = LayerConfig(batch, fused_attention=True, **sizes)
    with torch.device("meta"):
        net = built_in_net(name, model, config)
    return net, capture(net, batch), model.layers(config)


@pytest.mark.parametrize(
    "name", ["alexnet", "resnet18", "googlenet", "inception3", "gpt2", "llama3-8b", "distbelief-speech"]
)
def test_each_layer_has_the_tensors_and_flops_of_its_description(name):
    _, (rows, warnings), layers = captured(name)
    assert not warnings
    for row, layer in zip(rows, layers, strict=True):
        assert sorted(row.gradient_bytes) == sorted(4 * one.size for one in layer.tensors if not one.tied)
        for kernels, steps in zip(row.kernels, (layer.forward, layer.backward), strict=True):
            assert sum(kernel.flops for kernel in kernels) == sum(step.flops for step in steps)


@pytest.mark.parametrize("name", ["vgg16", "resnet18", "gpt2", "llama3-8b"])
def test_autograd_saves_what_the_description_says(name):
    _, (rows, _), layers = captured(name)
    described = sum(layer.saved_bytes for layer in layers)
    assert sum(row.saved_bytes for row in rows) == pytest.approx(described, rel=0.04)


@pytest.mark.parametrize(("name", "causal"), [("llama3-8b", True), ("bert-base", False)])
def test_attention_is_captured_as_one_kernel_each_way(name, causal):
    _, (rows, _), layers = captured(name)
    (described,) = (step for step in layers[1].forward if isinstance(step, Attention))
    attentions = [
        kernel for one_way in rows[1].kernels for kernel in one_way if isinstance(kernel, Attention)
    ]
    assert described.causal == causal
    assert attentions == [described, replace(described, backward=True)]


@pytest.mark.parametrize("name", ["bert-base", "llama3-8b", "googlenet"])
def test_a_small_version_really_trains(name):
    model = MODELS[name]
    if name != "googlenet":
        small = {"layers": 1, "hidden": 32, "heads": 4, "kv_heads": 2, "head_dim": 8, "ffn": 48, "vocab": 50}
        model = replace(model, shape=replace(model.shape, **small))
    net = built_in_net(name, model, LayerConfig(2, image_size=32, seq_len=12))
    net.run_pass(net.batch(2))
    assert all(parameter.grad.isfinite().all() for parameter in net.module.parameters())
