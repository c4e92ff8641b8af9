"""Markov chains in one umbrella window. A draw is a symmetry of the lattice, a trajectory, and a few flow proposals.

A flow may learn a slab in one direction only, or a droplet better in some places than in others. The symmetries restore
what it leaves out, and the trajectory moves a chain off a field whose weight is too high for any proposal.
"""

import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial
from jaxtyping import PRNGKeyArray

from lattice_flows.device.arrays import batch_first, batch_last
from lattice_flows.device.compiling import on_chains
from lattice_flows.device.trees import Packed
from lattice_flows.flows.base import accelerated
from lattice_flows.kernels.choice import backend_for_sums
from lattice_flows.sampling.moves.base import Phi, Target, passes, select
from lattice_flows.sampling.moves.hmc import HybridMonteCarlo, trajectory
from lattice_flows.sampling.moves.proposals import log_weight_of_given, propose
from lattice_flows.sampling.results import WindowDraws
from lattice_flows.theory import Phi4
from lattice_flows.theory.gaussian import FreeField
from lattice_flows.theory.space import PERIODIC
from lattice_flows.theory.terms import Terms
from lattice_flows.theory.umbrella import Umbrella, mean_of_sites, with_umbrella

DRAWS_IN_A_CALL = 32
_PROPOSALS, _LEAPFROGS = 4, 6  # in a draw, which then spends about as long on each


class _Symmetries(NamedTuple):
    """Those of the lattice that keep S and M."""

    shifts: tuple[int, ...]  # axes
    swaps: tuple[tuple[int, int], ...]

    def applied(self, key: PRNGKeyArray, f: Array) -> Array:
        shift_key, swap_key = jax.random.split(key)
        for axis, luck in zip(self.shifts, jax.random.uniform(shift_key, (len(self.shifts),)), strict=True):
            f = jnp.roll(f, (luck * f.shape[axis]).astype(int), axis)
        branches = [lambda f: f, *(lambda f, pair=pair: f.swapaxes(*pair) for pair in self.swaps)]
        return jax.lax.switch(jax.random.randint(swap_key, (), 0, len(branches)), branches, f)


class _Problem(NamedTuple):
    target: Target
    tilted: Target  # with a uniform field for the umbrella, so that its force is local
    umbrella: Umbrella
    field: float  # the slope of that in M
    symmetries: _Symmetries


class WindowChains:
    """The chains start from the flow's proposals. `mean` is about that of M in the window."""

    def __init__(
        self, theory: Phi4, umbrella: Umbrella, mean: float, flow: Any, free: FreeField, key: np.ndarray, chains: int
    ) -> None:
        space, field, backend = theory.space, umbrella.force(mean), backend_for_sums()
        tilted = theory.terms.plus(Terms(potential={1: -field / theory.volume})).as_pytree(space)
        shifts = tuple(axis for axis, kind in enumerate(space.boundary) if kind == PERIODIC)
        symmetries = _Symmetries(shifts, tuple(itertools.combinations(space.time_axes, 2)))
        problem = _Problem(
            Target(window_action(theory, umbrella), flow=accelerated(flow), backend=backend),
            Target(tilted, backend=backend),
            umbrella,
            field,
            _Symmetries((), ()) if theory.terms.varying else symmetries,
        )
        self._problem, self._key, self._calls = Packed.of(problem), key, 0
        self._phi = np.full((chains, *theory.shape), np.nan, np.float32)
        self._step = HybridMonteCarlo().init(free, chains).step

    def advance(self, *, tuning: bool) -> WindowDraws:
        """Make DRAWS_IN_A_CALL draws of each chain."""
        self._phi, acceptance, draws = on_chains(_draws, self._problem, self._key, self._calls, self._phi, self._step)
        self._calls += 1
        if tuning:
            self._step = self._step * np.exp(acceptance.mean() - 0.75)
        return draws


def window_action(theory: Phi4, umbrella: Umbrella) -> Any:
    return Partial(with_umbrella, theory.action_pytree(), umbrella)


def _draws(problem: _Problem, key: PRNGKeyArray, phi: Phi, step: Array) -> tuple[Phi, Array, WindowDraws]:
    def left_out(phi: Phi) -> Array:
        m = mean_of_sites(phi)
        return problem.umbrella.bias(m) + problem.field * m

    def draw(f: Array, key: PRNGKeyArray) -> tuple[Array, tuple[Array, WindowDraws]]:
        symmetry_key, trajectory_key, accept_key, proposal_key = jax.random.split(key, 4)
        phi = batch_first(problem.symmetries.applied(symmetry_key, f))
        moved, info = trajectory(trajectory_key, phi, problem.tilted, step, jnp.asarray(_LEAPFROGS))
        phi = select(passes(accept_key, left_out(phi) - left_out(moved)), moved, phi)
        m = mean_of_sites(phi)
        log_weight = jnp.where(jnp.isnan(m), -jnp.inf, log_weight_of_given(problem.target, phi))  # NaN before the start
        made = propose(proposal_key, phi, log_weight, problem.target, jnp.ones(_PROPOSALS, bool))
        record = WindowDraws(m.astype(jnp.float32), log_weight, made.log_weight.T)
        return batch_last(made.held_last(made.phi, phi)), (info.probability, record)

    f, records = jax.lax.scan(draw, batch_last(phi), jax.random.split(key, DRAWS_IN_A_CALL))
    probability, draws = records
    return batch_first(f), probability.mean(0), jax.tree.map(lambda series: series.swapaxes(0, 1), draws)
