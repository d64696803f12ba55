"""Parts that kernels of every kind share."""
