"""A plain DDP training script, as a user would have it. It knows nothing of simdist."""

import argparse
import os

import torch
from torch import nn

VOCABULARY, WIDTH, TOKENS = 32_000, 2048, 1024

parser = argparse.ArgumentParser()
parser.add_argument("--batch", type=int, default=8)
batch = parser.parse_args().batch

torch.distributed.init_process_group("nccl")
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
blocks = [nn.TransformerEncoderLayer(WIDTH, 16, 4 * WIDTH, dropout=0.0, batch_first=True) for _ in range(8)]
layers = nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), *blocks, nn.Linear(WIDTH, VOCABULARY))
model = nn.parallel.DistributedDataParallel(layers.cuda())
optimizer = torch.optim.AdamW(model.parameters(), fused=True)

for _ in range(1000):
    tokens = torch.randint(VOCABULARY, (batch, TOKENS)).cuda()
    with torch.autocast("cuda", torch.bfloat16):
        loss = nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten())
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
