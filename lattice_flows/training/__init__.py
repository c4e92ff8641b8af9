"""Losses, the optimizer and the training loop, for any model with `sample` and `log_prob`."""

from lattice_flows.training.loop import fit
from lattice_flows.training.losses import forward_kl, reverse_kl

__all__ = ["fit", "forward_kl", "reverse_kl"]
