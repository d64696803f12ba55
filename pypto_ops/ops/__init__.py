"""Registers `torch.ops.pypto.*`. Each op plans a tiling and launches a kernel from `kernels/`."""

from pypto_ops.ops import activation, add, linear, matmul

__all__ = ["activation", "add", "linear", "matmul"]
