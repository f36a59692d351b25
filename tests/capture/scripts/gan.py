"""Two nets, whose optimizers take turns."""

import torch
from torch import nn

artist = nn.Sequential(nn.Linear(64, 512), nn.ReLU(), nn.Linear(512, 784), nn.Tanh()).cuda()
critic = nn.Sequential(nn.Linear(784, 256), nn.LeakyReLU(), nn.Linear(256, 1)).cuda()
painting, judging = (torch.optim.RMSprop(net.parameters()) for net in (artist, critic))
for _ in range(100):
    forged = artist(torch.randn(128, 64, device="cuda"))
    judging.zero_grad()
    (critic(forged.detach()).mean() - critic(torch.rand(128, 784).cuda()).mean()).backward()
    judging.step()
    painting.zero_grad()
    (-critic(forged).mean()).backward()
    painting.step()
