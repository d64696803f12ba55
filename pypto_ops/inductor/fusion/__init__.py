"""Chooses regions of a graph, and replaces each by one generated kernel."""
