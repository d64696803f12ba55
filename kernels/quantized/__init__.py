"""Quantization, and products of quantized operands."""
