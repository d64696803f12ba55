"""The record of an op, and what connects it to PyTorch."""
