"""A transformer on an image's patches and a caption of varying length: split by tensor, and sharded."""

import os

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn import functional
from torch.nn.functional import scaled_dot_product_attention as attend
from torch.utils.checkpoint import checkpoint

WIDTH, HEAD, WORDS, BATCH, PASSES, SPLIT = 256, 32, 1024, 4, 2, 2


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH, False), nn.Linear(WIDTH, WIDTH, False)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH, False), nn.Linear(4 * WIDTH, WIDTH, False)

    def forward(self, x, mask):
        heads = self.qkv(self.norm(x)).unflatten(2, (-1, 3, HEAD)).permute(3, 0, 2, 1, 4)
        if mask is None:
            grouped = heads[1:, :, ::2]
            mixed = attend(heads[0], *grouped, is_causal=True, enable_gqa=True)
        else:
            mixed = attend(*heads, attn_mask=mask)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.down(functional.gelu(self.up(x)))


class Captioner(nn.Module):
    def __init__(self):
        super().__init__()
        self.patches = nn.Conv2d(3, WIDTH, 16, stride=16).requires_grad_(False)
        self.words, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS, False)
        self.blocks = nn.ModuleList([Block(), Block()])

    def forward(self, tokens, images):
        x = torch.cat([self.patches(images).flatten(2).mT, self.words(tokens)], dim=1)
        mask = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool, device="cuda").tril()
        x = checkpoint(self.blocks[1], self.blocks[0](x, mask), None, use_reentrant=False)
        scores = self.head(x[:, -tokens.shape[1] - 1 : -1])
        return functional.cross_entropy(scores.flatten(0, 1).float(), tokens.flatten())


shape = int(os.environ["WORLD_SIZE"]) // SPLIT, SPLIT
mesh = init_device_mesh("cuda", shape, mesh_dim_names=("data", "model"))
sharding = {"mesh": mesh["data"], "mp_policy": MixedPrecisionPolicy(torch.bfloat16, torch.float32)}
net = Captioner().cuda()
for block in net.blocks:
    split = {"qkv": ColwiseParallel, "out": RowwiseParallel, "up": ColwiseParallel, "down": RowwiseParallel}
    parallelize_module(block, mesh["model"], {name: style() for name, style in split.items()})
    fully_shard(block, **sharding)
fully_shard(net, **sharding)
optimizer = torch.optim.AdamW([one for one in net.parameters() if one.requires_grad], foreach=False)
for step in range(20):
    for _ in range(PASSES):
        images = torch.randn(BATCH, 3, 64, 64).to("cuda", memory_format=torch.channels_last)
        loss = net(torch.randint(WORDS, (BATCH, 48 - 8 * (step % 3))).cuda(), images)
        loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    latest = net.head.weight.detach().to_local().cpu()
