"""The built-in ImageNet classifiers, in torchvision's shapes and without auxiliary heads."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial

from simdist.models.convnet import ConvBlock, ConvNet, Maps, Pair, concat
from simdist.models.layer import Architecture, TrainingDefaults

CLASSES = 1000


def _unit(x: Maps, filters: int, window: int | Pair = 1, stride: int = 1, pad: int | Pair = 0) -> Maps:
    return x.conv(filters, window, stride, pad).norm().relu()


def _classify(x: Maps) -> Maps:
    return x.linear(CLASSES).loss()


def _alexnet() -> Iterator[ConvBlock]:
    def conv(x: Maps, filters: int, window: int, stride: int = 1) -> Maps:
        return x.conv(filters, window, stride, pad=min(window // 2, 2), bias=True).relu()

    yield ConvBlock("conv1", lambda x: conv(x, 64, 11, stride=4).max_pool(3, 2))
    yield ConvBlock("conv2", lambda x: conv(x, 192, 5).max_pool(3, 2))
    yield ConvBlock("conv3", conv, (384, 3))
    yield ConvBlock("conv4", conv, (256, 3))
    yield ConvBlock("conv5", lambda x: conv(x, 256, 3).max_pool(3, 2))
    yield ConvBlock("fc6", lambda x: x.average_pool(6).dropout().linear(4096).relu())
    yield ConvBlock("fc7", lambda x: x.dropout().linear(4096).relu())
    yield ConvBlock("fc8", _classify)


def _vgg(*depths: int) -> Iterator[ConvBlock]:
    def conv(x: Maps, filters: int, pooled: bool) -> Maps:
        x = x.conv(filters, 3, pad=1, bias=True).relu()
        return x.max_pool(2, 2) if pooled else x

    for stage, (filters, depth) in enumerate(zip((64, 128, 256, 512, 512), depths, strict=True), 1):
        for index in range(1, depth + 1):
            yield ConvBlock(f"conv{stage}_{index}", conv, (filters, index == depth))
    yield ConvBlock("fc6", lambda x: x.average_pool(7).linear(4096).relu().dropout())
    yield ConvBlock("fc7", lambda x: x.linear(4096).relu().dropout())
    yield ConvBlock("fc8", _classify)


def _basic(x: Maps, width: int, stride: int) -> Maps:
    return _residual(x, _unit(x, width, 3, stride, 1).conv(width, 3, pad=1).norm(), stride)


def _bottleneck(x: Maps, width: int, stride: int) -> Maps:
    return _residual(x, _unit(_unit(x, width), width, 3, stride, 1).conv(4 * width, 1).norm(), stride)


def _residual(x: Maps, branch: Maps, stride: int) -> Maps:
    x = x.fork(2)
    if stride > 1 or x.channels != branch.channels:
        x = x.conv(branch.channels, 1, stride).norm()
    return branch.add(x).relu()


def _resnet(block: Callable[[Maps, int, int], Maps], *depths: int) -> Iterator[ConvBlock]:
    yield ConvBlock("stem", lambda x: _unit(x, 64, 7, 2, 3).max_pool(3, 2, 1))
    for stage, (width, depth) in enumerate(zip((64, 128, 256, 512), depths, strict=True), 1):
        yield ConvBlock(f"stage{stage} entry", block, (width, 1 if stage == 1 else 2))
        yield from [ConvBlock(f"stage{stage} block", block, (width, 1))] * (depth - 1)
    yield ConvBlock("fc", lambda x: _classify(x.average_pool(1)))


def _googlenet_module(x: Maps, point: int, into_a: int, a: int, into_b: int, b: int, pooled: int) -> Maps:
    # Both wide branches are 3 × 3 in torchvision; the paper's second is 5 × 5.
    return concat(
        _unit(x.fork(4), point),
        _unit(_unit(x, into_a), a, 3, pad=1),
        _unit(_unit(x, into_b), b, 3, pad=1),
        _unit(x.max_pool(3, 1, 1), pooled),
    )


def _googlenet() -> Iterator[ConvBlock]:
    def halve(x: Maps, window: int = 3) -> Maps:
        return x.max_pool(window, 2, ceil=True)

    module = _googlenet_module
    yield ConvBlock("conv1", lambda x: halve(_unit(x, 64, 7, 2, 3)))
    yield ConvBlock("conv2", _unit, (64,))
    yield ConvBlock("conv3", lambda x: halve(_unit(x, 192, 3, pad=1)))
    yield ConvBlock("inception3a", module, (64, 96, 128, 16, 32, 32))
    yield ConvBlock("inception3b", lambda x: halve(module(x, 128, 128, 192, 32, 96, 64)))
    yield ConvBlock("inception4a", module, (192, 96, 208, 16, 48, 64))
    yield ConvBlock("inception4b", module, (160, 112, 224, 24, 64, 64))
    yield ConvBlock("inception4c", module, (128, 128, 256, 24, 64, 64))
    yield ConvBlock("inception4d", module, (112, 144, 288, 32, 64, 64))
    yield ConvBlock("inception4e", lambda x: halve(module(x, 256, 160, 320, 32, 128, 128), 2))
    yield ConvBlock("inception5a", module, (256, 160, 320, 32, 128, 128))
    yield ConvBlock("inception5b", module, (384, 192, 384, 48, 128, 128))
    yield ConvBlock("fc", lambda x: _classify(x.average_pool(1).dropout()))


def _across(x: Maps, filters: int, length: int = 7) -> Maps:
    return _unit(x, filters, (1, length), pad=(0, length // 2))


def _down(x: Maps, filters: int, length: int = 7) -> Maps:
    return _unit(x, filters, (length, 1), pad=(length // 2, 0))


def _double(x: Maps, stride: int, pad: int) -> Maps:
    return _unit(_unit(_unit(x, 64), 96, 3, pad=1), 96, 3, stride, pad)


def _inception_a(x: Maps, pooled: int) -> Maps:
    return concat(
        _unit(x.fork(4), 64),
        _unit(_unit(x, 48), 64, 5, pad=2),
        _double(x, stride=1, pad=1),
        _unit(x.average_pool(), pooled),
    )


def _inception_b(x: Maps) -> Maps:
    return concat(_unit(x.fork(3), 384, 3, stride=2), _double(x, stride=2, pad=0), x.max_pool(3, 2))


def _inception_c(x: Maps, width: int) -> Maps:
    return concat(
        _unit(x.fork(4), 192),
        _down(_across(_unit(x, width), width), 192),
        _across(_down(_across(_down(_unit(x, width), width), width), width), 192),
        _unit(x.average_pool(), 192),
    )


def _inception_d(x: Maps) -> Maps:
    return concat(
        _unit(_unit(x.fork(3), 192), 320, 3, stride=2),
        _unit(_down(_across(_unit(x, 192), 192), 192), 192, 3, stride=2),
        x.max_pool(3, 2),
    )


def _inception_e(x: Maps) -> Maps:
    def both_ways(y: Maps) -> Maps:
        return concat(_across(y.fork(2), 384, 3), _down(y, 384, 3))

    return concat(
        _unit(x.fork(4), 320),
        both_ways(_unit(x, 384)),
        both_ways(_unit(_unit(x, 448), 384, 3, pad=1)),
        _unit(x.average_pool(), 192),
    )


def _inception3() -> Iterator[ConvBlock]:
    yield ConvBlock("conv1a", _unit, (32, 3, 2))
    yield ConvBlock("conv2a", _unit, (32, 3))
    yield ConvBlock("conv2b", lambda x: _unit(x, 64, 3, pad=1).max_pool(3, 2))
    yield ConvBlock("conv3b", _unit, (80,))
    yield ConvBlock("conv4a", lambda x: _unit(x, 192, 3).max_pool(3, 2))
    for letter, pooled in zip("bcd", (32, 64, 64), strict=True):
        yield ConvBlock(f"mixed5{letter}", _inception_a, (pooled,))
    yield ConvBlock("mixed6a", _inception_b)
    for letter, width in zip("bcde", (128, 160, 160, 192), strict=True):
        yield ConvBlock(f"mixed6{letter}", _inception_c, (width,))
    yield ConvBlock("mixed7a", _inception_d)
    yield ConvBlock("mixed7b", _inception_e)
    yield ConvBlock("mixed7c", _inception_e)
    yield ConvBlock("fc", lambda x: _classify(x.average_pool(1).dropout()))


def _net(blocks: Callable[[], Iterable[ConvBlock]], micro_batch: int = 64, image_size: int = 224) -> ConvNet:
    return ConvNet(blocks, TrainingDefaults(micro_batch, "momentum", image_size=image_size))


CNNS: dict[str, Architecture] = {
    "alexnet": _net(_alexnet, micro_batch=256),
    "vgg16": _net(partial(_vgg, 2, 2, 3, 3, 3)),
    "vgg19": _net(partial(_vgg, 2, 2, 4, 4, 4)),
    "resnet18": _net(partial(_resnet, _basic, 2, 2, 2, 2)),
    "resnet34": _net(partial(_resnet, _basic, 3, 4, 6, 3)),
    "resnet50": _net(partial(_resnet, _bottleneck, 3, 4, 6, 3)),
    "resnet101": _net(partial(_resnet, _bottleneck, 3, 4, 23, 3), micro_batch=32),
    "resnet152": _net(partial(_resnet, _bottleneck, 3, 8, 36, 3), micro_batch=32),
    "inception3": _net(_inception3, image_size=299),
    "googlenet": _net(_googlenet),
}
