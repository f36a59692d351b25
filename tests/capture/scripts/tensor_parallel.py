"""Built on the meta device, split by tensor over four GPUs, and sharded over the rest."""

import os

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

mesh = init_device_mesh("cuda", (int(os.environ["WORLD_SIZE"]) // 4, 4), mesh_dim_names=("data", "model"))
with torch.device("meta"):
    net = nn.Sequential(
        *(
            nn.Sequential(nn.Linear(1024, 4096, False), nn.SiLU(), nn.Linear(4096, 1024, False))
            for _ in range(3)
        )
    )
for block in net:
    parallelize_module(block, mesh["model"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    fully_shard(block, mesh=mesh["data"])
fully_shard(net, mesh=mesh["data"]).to_empty(device="cuda")
for weight in net.parameters():
    nn.init.trunc_normal_(weight, std=0.02)
optimizer = torch.optim.AdamW(net.parameters())
for _ in range(10):
    net(torch.randn(32, 1024, device="cuda")).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
