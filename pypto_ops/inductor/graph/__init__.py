"""Reads and edits FX graphs."""
