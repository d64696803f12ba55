"""Passes and analyses that all targets share."""
