"""Kernels that work along rows."""
