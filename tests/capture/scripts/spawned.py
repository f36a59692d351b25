"""A recurrent net that starts its own ranks, and shards its optimizer."""

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.out = nn.Embedding(5000, 256), nn.Linear(512, 20)
        self.lstm = nn.LSTM(256, 512, 2, batch_first=True)

    def forward(self, tokens):
        return self.out(self.lstm(self.words(tokens))[0])


def train(rank, ranks):
    dist.init_process_group("nccl", init_method="tcp://127.0.0.1:23456", rank=rank, world_size=ranks)
    net = nn.parallel.DistributedDataParallel(Tagger().to(rank), device_ids=[rank])
    optimizer = ZeroRedundancyOptimizer(net.parameters(), torch.optim.Adam)
    for _ in range(10):
        tokens = torch.randint(5000, (32, 50)).to(rank)
        nn.functional.cross_entropy(net(tokens).mT, tokens % 20).backward()
        optimizer.step()
        optimizer.zero_grad()


if __name__ == "__main__":
    mp.spawn(train, args=(torch.cuda.device_count(),), nprocs=torch.cuda.device_count())
