"""Corrects Inductor and AOTAutograd where their results differ from those of eager PyTorch."""
