"""A mixture of experts in a Python loop, whose shapes depend on its router."""

import torch
from torch import nn


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(256, 8, bias=False)
        self.experts = nn.ModuleList(nn.Linear(256, 256, bias=False) for _ in range(8))

    def forward(self, tokens):
        weights, chosen = self.router(tokens).softmax(-1).topk(2)
        mixed = torch.zeros_like(tokens)
        for number, expert in enumerate(self.experts):
            rows, places = torch.where(chosen == number)
            if len(rows):
                mixed.index_add_(0, rows, expert(tokens[rows]) * weights[rows, places, None])
        return mixed


torch.set_default_device("cuda")
net = Mixture()
optimizer = torch.optim.Adam(net.parameters())
for _ in range(10):
    net(torch.randn(4096, 256)).abs().mean().backward()
    optimizer.step()
    net.zero_grad()
