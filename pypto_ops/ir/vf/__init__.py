"""`vf`: the ops on registers, which run inside a vector function."""
