"""A first script: one GPU, a loader with workers, and a checkpoint after every step."""

import shutil
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

shutil.rmtree("out", ignore_errors=True)
Path("out").mkdir()
samples = TensorDataset(torch.randn(512, 784), torch.randint(10, (512,)))
net = nn.Sequential(nn.Linear(784, 2048), nn.ReLU(), nn.Linear(2048, 10)).cuda()
optimizer = torch.optim.SGD(net.parameters(), lr=0.1, momentum=0.9)
for images, labels in DataLoader(samples, batch_size=64, shuffle=True, num_workers=2, pin_memory=True):
    scores = net(images.cuda())
    loss = nn.functional.cross_entropy(scores, labels.cuda())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    right = (scores.argmax(1).cpu() == labels).float().mean()
    print(f"loss {loss.item():.3f}, accuracy {right:.0%}")
    torch.save(net.state_dict(), "out/net.pt")
