from dataclasses import replace

import pytest

from simdist import ScenarioError
from simdist.models.cnns import CNNS
from simdist.models.kernels import Conv, Pointwise
from simdist.models.layer import LayerConfig

# As torchvision documents them: parameters, and billions of multiply-adds for one image.
# Its Inception v3 has 27,161,264 parameters, of which 3,326,696 are in the auxiliary head.
TORCHVISION = {
    "alexnet": (61_100_840, 0.71),
    "vgg16": (138_357_544, 15.47),
    "vgg19": (143_667_240, 19.63),
    "resnet18": (11_689_512, 1.81),
    "resnet34": (21_797_672, 3.66),
    "resnet50": (25_557_032, 4.09),
    "resnet101": (44_549_160, 7.80),
    "resnet152": (60_192_808, 11.51),
    "inception3": (27_161_264 - 3_326_696, 5.71),
    "googlenet": (6_624_904, 1.50),
}
RESNET = CNNS["resnet50"]
CONFIG = LayerConfig(micro_batch=2, image_size=224)


def flops(steps):
    return sum(step.flops for step in steps)


@pytest.mark.parametrize("name", CNNS)
def test_size_is_torchvisions(name):
    model, (parameters, multiply_adds) = CNNS[name], TORCHVISION[name]
    config = LayerConfig(micro_batch=1, image_size=model.training_defaults.image_size)
    assert model.parameters(config) == parameters
    forward = sum(flops(layer.forward) for layer in model.layers(config))
    assert forward / 2e9 == pytest.approx(multiply_adds, abs=0.005)


def test_vgg_has_its_411_mb_tensor_at_any_image_size():
    for image_size in (32, 224, 500):
        layers = CNNS["vgg16"].layers(replace(CONFIG, image_size=image_size))
        assert 4 * max(tensor.size for layer in layers for tensor in layer.tensors) == 411_041_792


def test_only_the_first_convolution_has_no_input_gradient():
    stem, block, *_ = RESNET.layers(CONFIG)
    assert [step.direction for step in stem.backward if isinstance(step, Conv)] == ["weights"]
    assert flops(block.backward) == 2 * flops(block.forward)


def test_repeated_blocks_are_one_object():
    layers = CNNS["resnet152"].layers(CONFIG)
    assert (len(layers), len(set(layers))) == (1 + 50 + 1, 1 + 8 + 1)


def test_compiling_cuts_memory_traffic_and_launches():
    def sweeps(config):
        steps = [step for layer in RESNET.layers(config) for step in layer.forward + layer.backward]
        return [step for step in steps if isinstance(step, Pointwise)]

    eager, fused = sweeps(CONFIG), sweeps(replace(CONFIG, compiled=True))
    assert sum(step.size_bytes for step in fused) < 0.7 * sum(step.size_bytes for step in eager)
    assert sum(step.launches for step in fused) < 0.8 * sum(step.launches for step in eager)


def test_full_recomputation_keeps_only_inputs():
    stem, block, *_ = RESNET.layers(replace(CONFIG, recompute="full"))
    assert (stem.saved_bytes, block.saved_bytes) == (2 * 3 * 224 * 224 * 4, 2 * 64 * 56 * 56 * 4)
    assert flops(block.backward) == 3 * flops(block.forward)


@pytest.mark.parametrize(("name", "smallest"), [("alexnet", 63), ("vgg16", 32), ("inception3", 75)])
def test_the_smallest_image_is_torchvisions(name, smallest):
    assert CNNS[name].layers(replace(CONFIG, image_size=smallest))
    with pytest.raises(ScenarioError, match=rf"training\.image_size: .*{smallest - 1}"):
        CNNS[name].layers(replace(CONFIG, image_size=smallest - 1))
