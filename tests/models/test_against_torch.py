"""PyTorch as the oracle for tensors, FLOPs and what autograd holds."""

import pytest

from simdist.models.cnns import CNNS
from simdist.models.fully_connected import Mlp
from simdist.models.layer import LayerConfig, TrainingDefaults
from simdist.models.lstm import LstmLanguageModel

torch = pytest.importorskip("torch")
nn = torch.nn
FlopCounterMode = pytest.importorskip("torch.utils.flop_counter").FlopCounterMode


def normed(channels, filters, window, stride=1):
    return [nn.Conv2d(channels, filters, window, stride, window // 2, bias=False), nn.BatchNorm2d(filters)]


class Bottleneck(nn.Module):
    def __init__(self, channels, width, stride):
        super().__init__()
        self.branch = nn.Sequential(
            *normed(channels, width, 1),
            nn.ReLU(inplace=True),
            *normed(width, width, 3, stride),
            nn.ReLU(inplace=True),
            *normed(width, 4 * width, 1),
        )
        self.shortcut = nn.Sequential(
            *normed(channels, 4 * width, 1, stride) if channels != 4 * width else []
        )

    def forward(self, x):
        return self.branch(x).add_(self.shortcut(x)).relu_()


def resnet50():
    modules, channels = [*normed(3, 64, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)], 64
    for width, depth in (64, 3), (128, 4), (256, 6), (512, 3):
        for index in range(depth):
            modules.append(Bottleneck(channels, width, 2 if index == 0 and width > 64 else 1))
            channels = 4 * width
    return nn.Sequential(*modules, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(2048, 1000))


def vgg16():
    modules, channels = [], 3
    for filters, depth in (64, 2), (128, 2), (256, 3), (512, 3), (512, 3):
        for _ in range(depth):
            modules += [nn.Conv2d(channels, filters, 3, padding=1), nn.ReLU(inplace=True)]
            channels = filters
        modules.append(nn.MaxPool2d(2))
    modules += [nn.AdaptiveAvgPool2d(7), nn.Flatten()]
    for features in 512 * 7 * 7, 4096:
        modules += [nn.Linear(features, 4096), nn.ReLU(inplace=True), nn.Dropout()]
    return nn.Sequential(*modules, nn.Linear(4096, 1000))


def train_once(net, samples):
    """The FLOPs of a forward and a backward pass, and the bytes of activations saved between them."""
    saved = {}

    def note(tensor):
        storage = tensor.untyped_storage()
        saved[id(storage)] = storage
        return tensor

    with FlopCounterMode(display=False) as counter:
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            output = net(samples)
        output.sum().backward()
    weights = {id(parameter.untyped_storage()) for parameter in net.parameters()}
    return counter.get_total_flops(), sum(s.nbytes() for key, s in saved.items() if key not in weights)


def assert_alike(layers, net, samples):
    flops, saved_bytes = train_once(net, samples)
    assert [t.shape for layer in layers for t in layer.tensors] == [tuple(p.shape) for p in net.parameters()]
    assert sum(step.flops for layer in layers for step in layer.forward + layer.backward) == flops
    # The slack is for batch norm's statistics, and for dropout masks, which only CUDA packs into bytes.
    assert sum(layer.saved_bytes for layer in layers) == pytest.approx(saved_bytes, rel=0.003)


@pytest.mark.parametrize("image_size", [224, 161])
@pytest.mark.parametrize("build", [resnet50, vgg16])
def test_cnn(build, image_size):
    layers = CNNS[build.__name__].layers(LayerConfig(micro_batch=8, image_size=image_size))
    with torch.device("meta"):
        assert_alike(layers, build(), torch.empty(8, 3, image_size, image_size))


def test_mlp():
    net = nn.Sequential(nn.Linear(44, 256), nn.ReLU(), nn.Linear(256, 99), nn.ReLU(), nn.Linear(99, 10))
    assert_alike(Mlp((44, 256, 99, 10)).layers(LayerConfig(micro_batch=32)), net, torch.ones(32, 44))


def test_lstm_tensors():
    model = LstmLanguageModel(vocab=500, hidden=16, depth=2, training_defaults=TrainingDefaults(1, "sgd"))
    net = nn.ModuleList([nn.Embedding(500, 16), nn.LSTM(16, 16, num_layers=2), nn.Linear(16, 500)])
    config = LayerConfig(micro_batch=4, seq_len=7)
    shapes = [tensor.shape for layer in model.layers(config) for tensor in layer.tensors]
    assert shapes == [tuple(parameter.shape) for parameter in net.parameters()]
    assert model.parameters(config) == sum(parameter.numel() for parameter in net.parameters())
