"""A diffusion U-Net, with a moving average of its weights."""

import copy

import torch
from torch import nn


def stage(inputs, outputs):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), nn.GroupNorm(8, outputs), nn.SiLU())


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.time, self.down, self.middle = nn.Embedding(1000, 64), stage(3, 64), stage(64, 128)
        self.attention = nn.MultiheadAttention(128, 4, batch_first=True)
        self.up = nn.ConvTranspose2d(128, 64, 2, 2)
        self.out = nn.Sequential(stage(128, 64), nn.Upsample(scale_factor=1), nn.Conv2d(64, 3, 1))

    def forward(self, images, times):
        skip = self.down(images) + self.time(times)[:, :, None, None]
        low = self.middle(nn.functional.avg_pool2d(skip, 2))
        pixels = low.flatten(2).mT
        low = low + self.attention(pixels, pixels, pixels, need_weights=False)[0].mT.reshape(low.shape)
        return self.out(torch.cat([self.up(low), skip], 1))


device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
net = UNet().to(device)
average = copy.deepcopy(net).requires_grad_(False)
optimizer = torch.optim.Adam(net.parameters(), 2e-4)
kept = torch.cumprod(1 - torch.linspace(1e-4, 0.02, 1000), 0).to(device)
generator = torch.Generator(device).manual_seed(0)
for _ in range(1000):
    images = torch.rand(16, 3, 64, 64).to(device)
    times = torch.randint(1000, (16,), device=device)
    noise, share = (
        torch.randn(images.shape, device=device, generator=generator),
        kept[times].view(-1, 1, 1, 1),
    )
    loss = nn.functional.mse_loss(net(share.sqrt() * images + (1 - share).sqrt() * noise, times), noise)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    for slow, fast in zip(average.parameters(), net.parameters(), strict=True):
        slow.data.lerp_(fast.data, 0.001)
