"""Theories: their lattice, action, symmetry and observables. Importing this does not import JAX."""

from lattice_flows.theory.base import Action, Symmetry, Theory
from lattice_flows.theory.custom import CustomAction, StoredAction
from lattice_flows.theory.phi4 import Phi4

__all__ = ["Action", "CustomAction", "Phi4", "StoredAction", "Symmetry", "Theory"]
