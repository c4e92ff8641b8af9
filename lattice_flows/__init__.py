"""Exact sampling of lattice φ⁴ theory with normalizing flows."""
