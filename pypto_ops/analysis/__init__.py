"""Readers of a simulated launch: the sanitizer and the timeline."""
