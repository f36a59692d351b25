"""Runs on GPUs, or for real on CPUs over Gloo. There it counts one step's FLOPs and bytes itself."""

import json
import sys
from collections import Counter

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

sent = Counter()


class Sending(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "c10d":
            sizes = [one.nbytes for one in tree_leaves(args) if isinstance(one, torch.Tensor)]
            sent[op.overloadpacket.__name__.replace("_", "").removesuffix("base")] += max(sizes)
        return op(*args, **kwargs or {})


def step():
    for _ in range(2):
        images = torch.randn(6, 3, 16, 16, device=device)
        checkpoint(net, images, use_reentrant=False).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()


device = "cuda" if torch.cuda.is_available() else "cpu"
dist.init_process_group("nccl" if device == "cuda" else "gloo")
net = nn.Sequential(
    nn.Conv2d(3, 10, 3, 2, 1),
    nn.ReLU(),
    nn.Flatten(),
    nn.Linear(640, 301),
    nn.GELU(),
    nn.Linear(301, 7),
    nn.Tanh(),
).to(device)
if sys.argv[1] == "ddp":
    net = nn.parallel.DistributedDataParallel(net)
else:
    for module in (net[3], net):
        fully_shard(module)
optimizer = torch.optim.Adam(net.parameters())
for _ in range(5):
    step()
with Sending(), FlopCounterMode(display=False) as counter:
    step()
if dist.get_rank() == 0:
    print(json.dumps({"flops": counter.get_total_flops(), **sent}))
dist.destroy_process_group()
