"""Turns IR into something that runs. No target imports another."""
