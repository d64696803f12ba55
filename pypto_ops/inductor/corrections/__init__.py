"""Steers Inductor and AOTAutograd away from results that differ from those of eager PyTorch."""
