"""Images under DDP, in fp16 with the loss scaler. With --total, the replicas divide one batch."""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

dist.init_process_group("nccl")
local = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(local)
net = nn.Sequential(
    nn.Conv2d(3, 64, 7, 2, 3, bias=False),
    nn.BatchNorm2d(64),
    nn.ReLU(inplace=True),
    nn.MaxPool2d(3, 2, 1),
    nn.Conv2d(64, 256, 3, padding=1),
    nn.BatchNorm2d(256),
    nn.ReLU(inplace=True),
    nn.AdaptiveAvgPool2d(1),
    nn.Flatten(),
    nn.Linear(256, 1000),
).to(local, memory_format=torch.channels_last)
net = nn.parallel.DistributedDataParallel(net, device_ids=[local])
optimizer = torch.optim.SGD(net.parameters(), 0.1, momentum=0.9, weight_decay=1e-4)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 100)
scaler = torch.amp.GradScaler()
samples = TensorDataset(torch.randn(256, 3, 64, 64), torch.randint(1000, (256,)))
batch = 64 // dist.get_world_size() if "--total" in sys.argv else 8
loader = DataLoader(samples, batch, sampler=DistributedSampler(samples), drop_last=True)
for _ in range(10):
    for images, labels in loader:
        with torch.autocast("cuda"):
            scores = net(images.to(local, memory_format=torch.channels_last, non_blocking=True))
            loss = nn.functional.cross_entropy(scores, labels.to(local), label_smoothing=0.1)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        schedule.step()
        dist.all_reduce(loss.detach(), dist.ReduceOp.AVG)
