"""Chooses tiling keys, TilingData and block counts for the shapes and strides of a call."""
