"""Scalar bijections of the real line: the analytic ones of arXiv:2601.10774, splines and mixtures."""

from lattice_flows.bijections.affine import Affine
from lattice_flows.bijections.base import Bijection, Family
from lattice_flows.bijections.cubic import CubicConjugation
from lattice_flows.bijections.mixture import GaussianMixtureCDF, LogisticMixtureCDF
from lattice_flows.bijections.rational import CubicRational
from lattice_flows.bijections.sinh import SinhConjugation
from lattice_flows.bijections.spec import FAMILIES, StackSpec
from lattice_flows.bijections.spline import RationalQuadraticSpline
from lattice_flows.bijections.stack import Stack

__all__ = [
    "FAMILIES",
    "Affine",
    "Bijection",
    "CubicConjugation",
    "CubicRational",
    "Family",
    "GaussianMixtureCDF",
    "LogisticMixtureCDF",
    "RationalQuadraticSpline",
    "SinhConjugation",
    "Stack",
    "StackSpec",
]
