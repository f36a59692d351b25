"""Typed tensors, a thread for batches, the profiler, a synchronised norm, and a packed GRU with CTC."""

from concurrent.futures import ThreadPoolExecutor

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import bf16_compress_hook
from torch.nn.utils import rnn


class Listener(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.gru = nn.SyncBatchNorm(12), nn.GRU(16, 32)

    def forward(self, sounds):
        packed = rnn.pack_padded_sequence(self.norm(sounds), [12, 9], batch_first=True)
        return rnn.pad_packed_sequence(self.gru(packed)[0])[0].log_softmax(2)


dist.init_process_group("nccl")
assert dist.get_backend() == "nccl"
ranks = torch.cuda.LongTensor([1])
dist.all_reduce(ranks)
assert ranks.item() == dist.get_world_size()
net = nn.parallel.DistributedDataParallel(Listener().cuda())
net.register_comm_hook(None, bf16_compress_hook)
optimizer = torch.optim.Adadelta(net.parameters())
with ThreadPoolExecutor(1) as pool, torch.profiler.profile():
    for _ in range(10):
        sounds = pool.submit(lambda: torch.randn(2, 12, 16).type(torch.cuda.FloatTensor)).result()
        nn.functional.ctc_loss(
            net(sounds), torch.ones(2, 3, dtype=torch.long).cuda(), [12, 9], [3, 3]
        ).backward()
        optimizer.step()
        optimizer.zero_grad()
