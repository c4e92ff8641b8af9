"""Scalar bijections of the real line with closed-form inverses (Gerdes and Cheng, arXiv:2601.10774)."""

from lattice_flows.bijections.affine import Affine
from lattice_flows.bijections.base import Bijection, Family
from lattice_flows.bijections.cubic import CubicConjugation
from lattice_flows.bijections.rational import CubicRational
from lattice_flows.bijections.sinh import SinhConjugation
from lattice_flows.bijections.spec import FAMILIES, StackSpec
from lattice_flows.bijections.stack import Stack

__all__ = [
    "FAMILIES",
    "Affine",
    "Bijection",
    "CubicConjugation",
    "CubicRational",
    "Family",
    "SinhConjugation",
    "Stack",
    "StackSpec",
]
