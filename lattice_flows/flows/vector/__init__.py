"""Flows on plain vectors. Every layer maps (batch, dim) arrays: `y, log_det = layer.forward(x)`, and `inverse`."""

from lattice_flows.flows.vector.chain import Chain, VectorFlow
from lattice_flows.flows.vector.layers import Autoregressive, Coupling, Elementwise, Householder, Layer, coupling_flow
from lattice_flows.flows.vector.radial import FourierRadial, NetworkRadial, Radial, RadialCoupling

__all__ = [
    "Autoregressive",
    "Chain",
    "Coupling",
    "Elementwise",
    "FourierRadial",
    "Householder",
    "Layer",
    "NetworkRadial",
    "Radial",
    "RadialCoupling",
    "VectorFlow",
    "coupling_flow",
]
