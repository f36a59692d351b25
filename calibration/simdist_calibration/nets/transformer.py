"""The transformer that a `Shape` describes, in eager PyTorch with fused attention."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from simdist.models.layer import Setting
from simdist.models.shape import Shape
from simdist.models.transformer import MASKED_SHARE, Transformer

ENCODER_DROPOUT = 0.1


def transformer_layers(model: Transformer, setting: Setting) -> list[tuple[str, nn.Module]]:
    shape = model.shape
    words, *positions = (tensor.shape[0] for tensor in model.layers(setting)[0].tensors)
    embedding, head = Embedding(shape, words, sum(positions)), Head(shape, words)
    if shape.tied and shape.lm_head:
        head.logits.weight = embedding.words.weight
    blocks = [("block", Block(shape, setting.seq_len)) for _ in range(shape.layers)]
    return [("embedding", embedding), *blocks, ("head", head)]


def predicted_tokens(shape: Shape, seq_len: int) -> int:
    return math.ceil(seq_len * MASKED_SHARE) if shape.encoder else seq_len


class Embedding(nn.Module):
    def __init__(self, shape: Shape, words: int, positions: int) -> None:
        super().__init__()
        self.words = nn.Embedding(words, shape.hidden)
        nn.init.normal_(self.words.weight, std=0.02)  # a tied head's softmax would otherwise underflow
        self.positions = nn.Parameter(torch.randn(positions, shape.hidden) * 0.02) if positions else None

    def forward(self, tokens: Tensor) -> Tensor:
        x: Tensor = self.words(tokens)
        return x if self.positions is None else x + self.positions[: tokens.shape[1]]


class Block(nn.Module):
    def __init__(self, shape: Shape, seq_len: int) -> None:
        super().__init__()
        self.attend = nn.Sequential(_norm(shape), SelfAttention(shape, seq_len), _dropout(shape))
        self.feed = nn.Sequential(
            _norm(shape),
            nn.Linear(shape.hidden, shape.ffn * (2 if shape.gated else 1), bias=not shape.gated),
            SwiGlu() if shape.gated else nn.GELU(),
            nn.Linear(shape.ffn, shape.hidden, bias=not shape.gated),
            _dropout(shape),
        )

    def forward(self, x: Tensor) -> Tensor:
        for half in (self.attend, self.feed):
            x = x + half(x)
        return x


class SelfAttention(nn.Module):
    def __init__(self, shape: Shape, seq_len: int) -> None:
        super().__init__()
        self.shape, self.heads = shape, [shape.heads, shape.kv_heads, shape.kv_heads]
        self.inward = nn.Linear(shape.hidden, sum(self.heads) * shape.head_dim, bias=not shape.gated)
        self.outward = nn.Linear(shape.heads * shape.head_dim, shape.hidden, bias=not shape.gated)
        self.rotate = Rotary(seq_len, shape.head_dim) if shape.gated else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        shape = self.shape
        parts = self.inward(x).unflatten(-1, (-1, shape.head_dim)).split(self.heads, 2)
        queries, keys, values = (part.transpose(1, 2) for part in parts)
        mixed = functional.scaled_dot_product_attention(
            self.rotate(queries),
            self.rotate(keys),
            values,
            is_causal=not shape.encoder,
            enable_gqa=shape.kv_heads < shape.heads,
        )
        output: Tensor = self.outward(mixed.transpose(1, 2).flatten(2))
        return output


class Rotary(nn.Module):
    cos: Tensor
    sin: Tensor

    def __init__(self, seq_len: int, head_dim: int) -> None:
        super().__init__()
        rates = 1e4 ** -(torch.arange(head_dim) % (head_dim / 2) * 2 / head_dim)
        angles = torch.outer(torch.arange(seq_len), rates)
        self.register_buffer("cos", angles.cos(), persistent=False)
        self.register_buffer("sin", angles.sin(), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        first, second = x.chunk(2, -1)
        return x * self.cos.to(x.dtype) + torch.cat([-second, first], -1) * self.sin.to(x.dtype)


class SwiGlu(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        gate, value = x.chunk(2, -1)
        return functional.silu(gate) * value


class Head(nn.Module):
    def __init__(self, shape: Shape, words: int) -> None:
        super().__init__()
        self.shape, self.norm = shape, _norm(shape)
        self.pooler = nn.Linear(shape.hidden, shape.hidden) if shape.encoder else None
        self.logits = nn.Linear(shape.hidden, words, bias=False) if shape.lm_head else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        x = self.norm(x)
        if self.pooler:  # it joins the masked tokens only so that it gets a gradient, as in pretraining
            x = x[:, : predicted_tokens(self.shape, x.shape[1])] + self.pooler(x[:, :1]).tanh()
        logits: Tensor = self.logits(x)
        return logits


def _norm(shape: Shape) -> nn.Module:
    return nn.RMSNorm(shape.hidden) if shape.gated else nn.LayerNorm(shape.hidden)


def _dropout(shape: Shape) -> nn.Module:
    return nn.Dropout(ENCODER_DROPOUT) if shape.encoder else nn.Identity()
