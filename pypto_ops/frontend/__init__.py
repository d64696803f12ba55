"""Translates a kernel's Python syntax tree to IR."""
