"""A decoder in plain PyTorch, as the oracle for parameter and FLOP counts."""

import pytest

torch = pytest.importorskip("torch")
nn = torch.nn
FlopCounterMode = pytest.importorskip("torch.utils.flop_counter").FlopCounterMode


class Adapted(nn.Module):
    """With an adapter for each of the matrices that are joined in `frozen`."""

    def __init__(self, frozen, rank, widths):
        super().__init__()
        self.frozen = frozen
        self.adapters = nn.ModuleList(
            nn.Sequential(nn.Linear(frozen.in_features, rank, bias=False), nn.Linear(rank, width, bias=False))
            for width in widths
        )

    def forward(self, x):
        return self.frozen(x) + torch.cat([adapter(x) for adapter in self.adapters], dim=-1)


def norm(shape):
    return nn.RMSNorm(shape.hidden) if shape.gated else nn.LayerNorm(shape.hidden)


class Attention(nn.Module):
    """Spelled out in products, because PyTorch counts no FLOPs for its fused CPU kernel."""

    def __init__(self, shape):
        super().__init__()
        self.shape, self.heads = shape, [shape.heads, shape.kv_heads, shape.kv_heads]
        self.inward = nn.Linear(shape.hidden, sum(self.heads) * shape.head_dim, bias=not shape.gated)
        self.outward = nn.Linear(shape.heads * shape.head_dim, shape.hidden, bias=not shape.gated)

    def forward(self, x):
        heads = self.inward(x).unflatten(-1, (-1, self.shape.head_dim)).transpose(1, 2)
        queries, keys, values = (
            part.repeat_interleave(self.shape.heads // part.shape[1], 1)
            for part in heads.split(self.heads, 1)
        )
        return self.outward(((queries @ keys.mT).softmax(-1) @ values).transpose(1, 2).flatten(2))


class Mlp(nn.Module):
    def __init__(self, shape):
        super().__init__()
        self.activation = nn.GLU() if shape.gated else nn.GELU()
        self.inward = nn.Linear(shape.hidden, shape.ffn * (2 if shape.gated else 1), bias=not shape.gated)
        self.outward = nn.Linear(shape.ffn, shape.hidden, bias=not shape.gated)

    def forward(self, x):
        return self.outward(self.activation(self.inward(x)))


class Experts(nn.Module):
    def __init__(self, shape):
        super().__init__()
        self.top_k, self.router = shape.top_k, nn.Linear(shape.hidden, shape.experts, bias=False)
        self.experts = nn.ModuleList(Mlp(shape) for _ in range(shape.experts))

    def forward(self, x):
        weights, chosen = self.router(x).softmax(-1).topk(self.top_k)
        result = torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            mine = (chosen == index).any(-1)
            result[mine] += expert(x[mine]) * weights[chosen == index][:, None]
        return result


class Decoder(nn.Module):
    def __init__(self, shape, tokens, lora_rank=None):
        super().__init__()
        self.words = nn.Embedding(shape.vocab, shape.hidden)
        self.positions = 0 if shape.gated else nn.Parameter(torch.zeros(tokens, shape.hidden))
        kinds = [Attention, Experts if shape.experts > 1 else Mlp] * shape.layers
        self.halves = nn.ModuleList(nn.Sequential(norm(shape), kind(shape)) for kind in kinds)
        self.norm = norm(shape)
        self.head = nn.Linear(shape.hidden, shape.vocab, bias=False) if shape.lm_head else nn.Identity()
        if shape.lm_head and shape.tied:
            self.head.weight = self.words.weight
        if lora_rank:
            self.requires_grad_(False)
            qkv = [heads * shape.head_dim for heads in (shape.heads, shape.kv_heads, shape.kv_heads)]
            for index, (_, half) in enumerate(self.halves):
                half.inward = Adapted(
                    half.inward, lora_rank, [shape.ffn] * (1 + shape.gated) if index % 2 else qkv
                )
                half.outward = Adapted(half.outward, lora_rank, [shape.hidden])

    def forward(self, tokens):
        # With a frozen embedding too, as fine-tuning libraries arrange so that checkpointing works.
        x = (self.words(tokens) + self.positions).requires_grad_()
        for half in self.halves:
            x = x + half(x)
        return self.head(self.norm(x))


def training_flops(net, batch, tokens):
    with FlopCounterMode(display=False) as counter:
        net(torch.arange(batch * tokens).view(batch, tokens)).sum().backward()
    return counter.get_total_flops()
