"""Models whose kernels hold integers, scalars and reductions. They take `graphs.inputs`."""

import torch
import torch.nn.functional as F


def integers(x, w, b):
    """Each primitive on integers, with values that need their high halves. `flip` ends a kernel."""
    wide = (x.float() * 2**36).long().flip(0)
    narrow = (wide * wide - 2**40).int().flip(0)
    mixed = torch.where(wide < narrow, wide ^ narrow, wide & -3).int() + narrow
    return mixed.flip(0).float() / 2**31 + (wide == 0).to(x.dtype)


def positions(x, w, b):
    """A mask from a count along the rows, an integer for each row, and one with no axes."""
    rows = (torch.arange(x.size(0), device=x.device) + (b[0] * 4).long()).flip(0)
    return x.masked_fill(torch.arange(x.size(1), device=x.device) > rows[:, None] * 2, -1)


def scalars(x, w, b):
    """Tensors with no axes, in each kind of kernel."""
    scaled = ((x @ w) * b[1]).flip(0)
    chosen = torch.where((b > 0)[2], scaled, b[3]).flip(0)
    return chosen + (chosen.amax(-1, keepdim=True) + b[4])


def per_row(x, w, b):
    """An epilogue's inputs that have one value for each row."""
    return torch.where((x > 0).flip(0)[:, :1], (x @ w) * x[:, 1:2], b)


def angles(x, w, b):
    turned = x * 1024
    return turned.sin() * b + turned.cos()


def loss(x, w, b):
    """Reductions down the columns, along a single row, and over all axes."""
    centered = x - x.mean(0)
    return centered.log_softmax(-1) * b.logsumexp(0) + F.mse_loss(centered, x)


GRAPHS = [integers, positions, scalars, per_row, angles, loss]
