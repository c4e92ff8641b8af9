"""Lattices, actions and what is measured on a field."""

from lattice_flows.theory.base import CustomAction, Theory
from lattice_flows.theory.phi4 import Phi4

__all__ = ["CustomAction", "Phi4", "Theory"]
