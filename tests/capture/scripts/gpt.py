"""A GPT of one's own: it evaluates before it trains, accumulates, and may be compiled."""

import argparse
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

parser = argparse.ArgumentParser()
parser.add_argument("--layers", type=int, default=2)
parser.add_argument("--compile", action="store_true")
parser.add_argument("--checkpoint", action="store_true")
options = parser.parse_args()
WIDTH, HEADS, WORDS, TOKENS, BATCH, PASSES = 512, 8, 8192, 256, 4, 2


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norms = nn.ModuleList([nn.LayerNorm(WIDTH), nn.RMSNorm(WIDTH)])
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH), nn.Dropout()
        )

    def forward(self, x):
        heads = self.qkv(self.norms[0](x)).view(BATCH, TOKENS, 3, HEADS, -1).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(self.norms[1](x))


class Gpt(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS, bias=False)
        self.head.weight = self.words.weight
        self.blocks = nn.ModuleList(Block() for _ in range(options.layers))

    def forward(self, tokens, targets):
        x = self.words(tokens)
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=True) if options.checkpoint else block(x)
        return functional.cross_entropy(self.head(x).flatten(0, 1), targets.flatten())


def next_batch():
    tokens = torch.randint(WORDS, (BATCH, TOKENS + 1)).pin_memory().to("cuda", non_blocking=True)
    return tokens[:, :-1], tokens[:, 1:]


torch.set_float32_matmul_precision("high")
model = Gpt().to("cuda")
optimizer = torch.optim.AdamW(model.parameters(), fused=True)
if options.compile:
    model = torch.compile(model)
if int(os.environ.get("WORLD_SIZE", 1)) > 1:
    dist.init_process_group(backend="nccl")
    model = nn.parallel.DistributedDataParallel(model, device_ids=[int(os.environ["LOCAL_RANK"])])
for step in range(100_000):
    if step % 1000 == 0:
        with torch.no_grad():
            losses = torch.zeros(5)
            for index in range(5):
                losses[index] = model(*next_batch()).item()
        print(f"validation loss {losses.mean():.4f}")
    for micro in range(PASSES):
        model.require_backward_grad_sync = micro == PASSES - 1
        with torch.amp.autocast(device_type="cuda", dtype=torch.bfloat16):
            loss = model(*next_batch()) / PASSES
        loss.backward()
    norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad(set_to_none=True)
    torch.cuda.synchronize()
    print(f"{step}: loss {loss:.4f}, norm {norm:.2f}, {torch.cuda.max_memory_allocated() >> 20} MiB")
