"""Factories such as a user would write."""

import time

import torch
from torch import nn


class Pause(torch.autograd.Function):
    """Takes known times on the clock that the tests put in place of the real one."""

    @staticmethod
    def forward(ctx, x, forward_s, backward_s):
        time.sleep(forward_s)
        ctx.backward_s = backward_s
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        time.sleep(ctx.backward_s)
        return gradient, None, None


class Slow(nn.Linear):
    def __init__(self, forward_s, backward_s):
        super().__init__(4, 4)
        self.seconds = forward_s, backward_s

    def forward(self, x):
        return Pause.apply(super().forward(x), *self.seconds)


class Shuffled(nn.Module):
    """Declares its layers in another order than it runs them, runs one twice, and works between them."""

    def __init__(self):
        super().__init__()
        self.last, self.twice, self.first = Slow(5, 6), Slow(3, 4), Slow(1, 2)
        self.unused = nn.Linear(4, 10)

    def forward(self, x):
        x = self.twice(self.twice(self.first(x)))
        return {"scores": self.last(Pause.apply(x, 10, 20)), "classes": 4}


def shuffled():
    return Shuffled(), lambda size: {"x": torch.randn(size, 4)}


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.wide, self.narrow = nn.Linear(6, 8, bias=False), nn.Linear(4, 6, bias=False)

    def forward(self, x):
        return self.wide(self.narrow(x))


def pairs():
    return nn.Sequential(Pair(), nn.Linear(8, 100).requires_grad_(False)), lambda size: torch.randn(size, 4)


def limited():
    """Batch 8 asks for more memory than there is, and batch 16 is interrupted."""

    def inputs(size):
        if size == 16:
            raise KeyboardInterrupt
        return torch.empty(2**60, dtype=torch.uint8) if size == 8 else torch.randn(size, 4)

    return nn.Linear(4, 4), inputs


def encoder():
    layer = nn.TransformerEncoderLayer(64, 4, 128, batch_first=True)
    return nn.TransformerEncoder(layer, 3), lambda size: torch.randn(size, 10, 64)


class Odd(nn.Module):
    def __init__(self):
        super().__init__()
        self.depthwise = nn.Conv2d(8, 8, 3, groups=8, bias=False)

    def forward(self, x):
        return torch.linalg.inv(self.depthwise(x))


def odd():
    return Odd(), lambda size: torch.randn(size, 8, 6, 6)


def peeking():
    return nn.Linear(4, 4), lambda size: torch.randn(size, int(torch.tensor(4.0).add(0).item()))


def bare():
    return nn.Linear(4, 4)
