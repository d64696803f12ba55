"""Finds the parts of a graph for which the library has a whole op."""
