"""Configurations: their keys, their defaults, and the presets. Nothing here imports JAX, so errors come at once."""
