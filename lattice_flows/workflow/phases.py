"""Giving each phase of a flow its share of the proposals.

Their free energies can differ by hundreds. So they are trained at equal shares, and weighed afterwards.
"""

from typing import Any

import jax
import numpy as np
import scipy
from jax import Array
from jaxtyping import PRNGKeyArray

from lattice_flows.device.compiling import on_chains
from lattice_flows.device.streams import stream
from lattice_flows.device.trees import Packed
from lattice_flows.flows.base import accelerated
from lattice_flows.flows.multiscale import Multiscale
from lattice_flows.sampling.moves.base import Target
from lattice_flows.sampling.moves.proposals import log_weight_of_proposed
from lattice_flows.theory import Theory

_LEAST_SHARE = 0.02  # a phase that hardly counts is still proposed, so that its weight is known, and can be reweighted
_ROUNDS, _CALLS, _FIELDS = 3, 16, 64  # which finds the shares to a few percent; more rounds help where phases overlap


def with_fitted_shares(flow: Any, theory: Theory, seed: int) -> Any:
    """Return a flow of several phases with the shares that they have in the theory, and any other as it is."""
    if not isinstance(flow, Multiscale) or len(flow.phases) == 1:
        return flow
    flow = jax.tree.map(lambda leaf: leaf, flow)
    for labels in np.arange(_ROUNDS * _CALLS).reshape(_ROUNDS, _CALLS).tolist():
        problem, key = Packed.of(Target(theory.action_pytree(), flow=accelerated(flow))), stream(seed, "phases")
        found = [on_chains(_weighed, problem, key, label, np.zeros(_FIELDS)) for label in labels]
        log_weight, chances = map(np.concatenate, zip(*found, strict=True))
        shares = np.maximum(np.nan_to_num(scipy.special.softmax(log_weight) @ np.nan_to_num(chances)), _LEAST_SHARE)
        flow.phase_shares.set_value(jax.device_put((shares / shares.sum()).astype(np.float32)))
    return flow


def _weighed(target: Target, key: PRNGKeyArray, like: Array) -> tuple[Array, Array]:
    phi, log_q = target.flow.sample(key, len(like))
    return log_weight_of_proposed(target, phi, log_q), target.flow.phase_chances(phi).T
