"""Binds arguments, specializes kernels and launches them on a target."""
