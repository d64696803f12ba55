"""A small GPT, and its training on sequences that count in steps."""

import math

import torch
from torch import nn
from torch.nn import functional as F

VOCABULARY, TOKENS, HEAD = 23, 17, 16


class Layer(nn.Module):
    def __init__(self, width, written_out):
        super().__init__()
        self.written_out = written_out
        self.norms = nn.ModuleList([nn.LayerNorm(width), nn.RMSNorm(width, eps=1e-6)])
        self.q, self.k, self.v, self.project = (nn.Linear(width, width, False) for _ in range(4))
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)

    def forward(self, x):
        h = self.norms[0](x)
        heads = (torch.unflatten(f(h), -1, (-1, HEAD)) for f in (self.q, self.k, self.v))
        q, k, v = (x.transpose(1, 2) for x in heads)
        if self.written_out:
            future = torch.ones(TOKENS, TOKENS, dtype=torch.bool, device=x.device).triu(1)
            h = (q @ k.mT / math.sqrt(HEAD)).masked_fill(future, -math.inf).softmax(-1) @ v
        else:
            h = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.project(h.transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.norms[1](x))))


class GPT(nn.Module):
    def __init__(self, width=64):
        super().__init__()
        torch.manual_seed(0)
        self.words = nn.Embedding(VOCABULARY, width)
        self.positions = nn.Parameter(torch.randn(TOKENS, width) / 10)
        self.layers = nn.Sequential(Layer(width, written_out=False), Layer(width, written_out=True))
        self.head = nn.Linear(width, VOCABULARY)

    def forward(self, tokens):
        logits = self.head(self.layers(self.words(tokens[:, :-1]) + self.positions))
        return F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())


def batches(count, size=8):
    generator = torch.Generator().manual_seed(1)
    start, step = torch.randint(1, VOCABULARY, (2, count, size, 1), generator=generator)
    return (start + step % 4 * torch.arange(TOKENS + 1)) % VOCABULARY


def train(model, data):
    """Returns the loss at each step."""
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=3e-3, foreach=False), []
    for tokens in data:
        optimizer.zero_grad()
        loss = model(tokens)
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return torch.stack(losses)
