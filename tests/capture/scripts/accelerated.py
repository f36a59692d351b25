"""An encoder from PyTorch's own layers, under accelerate."""

import torch
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

accelerator = Accelerator(gradient_accumulation_steps=4)
encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True), 2)
net = nn.Sequential(nn.Embedding(1000, 256), encoder, nn.Flatten(), nn.Linear(128 * 256, 2))
samples = TensorDataset(torch.randint(1000, (2048, 128)), torch.randint(2, (2048,)))
net, optimizer, loader = accelerator.prepare(net, torch.optim.Adam(net.parameters()), DataLoader(samples, 16))
for tokens, labels in loader:
    with accelerator.accumulate(net):
        loss = nn.functional.cross_entropy(net(tokens), labels)
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
    accelerator.print(accelerator.gather(loss.detach()).mean().item())
