"""Writes a kernel from a spec. Nothing here reads an FX graph."""
