"""Fields from sectors that are too rare for a chain to visit, each with the probability that it stands for.

If φ is drawn from the target and T is a map with log-determinant D, then for any function f

    ⟨f(φ)⟩ = ⟨f(Tφ) exp(S(φ) − S(Tφ) + D)⟩.

So forcing a move across a barrier, whatever it costs, gives a field on the far side and its share of the
probability. A sector with a share of 10⁻⁸ is measured as easily as one with 10⁻³.

Each function takes typical fields as (chain, *lattice), and returns the moved ones with the log of their shares.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax import Array
from jaxtyping import Float, PRNGKeyArray

from lattice_flows.device.arrays import batch_first, batch_last
from lattice_flows.device.compiling import on_chains
from lattice_flows.device.trees import Packed
from lattice_flows.sampling.moves.base import Target
from lattice_flows.sampling.moves.hmc import Tuning, trajectory
from lattice_flows.sampling.results import SITE, SLAB, WINDING
from lattice_flows.theory import Action, Theory
from lattice_flows.theory.landscape import Barriers
from lattice_flows.theory.lattice import longest_axes
from lattice_flows.theory.space import ANTIPERIODIC, wound

Fields = Float[np.ndarray, "chain *lattice"]
Moved = tuple[Fields, Float[np.ndarray, " chain"]]
_NEVER = -1e30  # log-odds that lose to any others, but are finite, so that a field with no uphill move still picks one
_MOSTLY_KINKED = 0.25  # if fewer fields than this are ordered, kinks are common, and the chains see them
_STAGES = 64  # of raising two walls; this gets their probability within a factor of two or three


class Scout:
    """Makes excursions for one theory. `tuning` is that of the chains whose fields it is given."""

    def __init__(self, theory: Theory, barriers: Barriers, tuning: Tuning, key: np.ndarray) -> None:
        self._action, self._problem = theory.host_action(), Packed.of(theory.action_pytree())
        self._terrain, self._tuning, self._key, self._axes = barriers, tuning, key, longest_axes(theory.shape)
        self._space = theory.space

    def excursions(self, phi: Fields, number: int) -> dict[str, Moved]:
        """Return one excursion of each kind from each field. The random numbers depend on `number` alone."""
        rng, phi = np.random.default_rng([*self._key, number]), phi.astype(float)
        with np.errstate(all="ignore"):
            found = self._turned(rng, phi) if self._space.is_vector else self._flipped(rng, phi, number)
            if (wells := self._terrain.wells) is not None:
                for goal in range(len(wells.means)):
                    steps = goal - wells.nearest(phi)
                    moved, log_det = wells.carry(phi, steps)
                    found[f"well{goal}"] = moved, np.where(steps != 0, self._uphill(phi, moved, log_det), -np.inf)
        return found

    def _flipped(self, rng: np.random.Generator, phi: Fields, number: int) -> dict[str, Moved]:
        return {SITE: self._site(rng, phi), "sign": (-phi, self._uphill(phi, -phi)), SLAB: self._slab(rng, phi, number)}

    def _turned(self, rng: np.random.Generator, phi: Fields) -> dict[str, Moved]:
        """A vector can turn around any barrier, but for one: two components may wind around the lattice."""
        axes = [axis for axis in self._axes if axis not in self._space.walled_axes]
        if self._space.components != 2 or not axes:
            return {}
        moved = wound(phi, 1 + rng.choice(axes), turns=rng.choice([-1, 1]))
        return {WINDING: (moved, self._uphill(phi, moved) + np.log(2 * len(axes)))}

    def _uphill(self, old: Fields, new: Fields, log_det: Any = 0.0) -> np.ndarray:
        """Return the log of the moves' shares. A move that gains probability leaves a rare sector, and has none."""
        gain = self._action(old) - self._action(new) + log_det
        return np.where(gain <= 0, gain, -np.inf)

    def _site(self, rng: np.random.Generator, phi: Fields) -> Moved:
        """Reflect one site, chosen in proportion to the share that this gives."""
        centres, chains = self._terrain.centres, np.arange(len(phi))
        centre = rng.choice(centres, len(phi))
        costs = batch_first(self._terrain.local.site_costs(batch_last(phi), centre)).reshape(len(phi), -1)
        log_odds = np.where(costs > 0, -costs, _NEVER)
        site = (log_odds + rng.gumbel(size=costs.shape)).argmax(1)  # this picks each at its odds
        moved = phi.reshape(len(phi), -1).copy()
        moved[chains, site] = 2 * centre - moved[chains, site]
        log_chance = log_odds[chains, site] - scipy.special.logsumexp(log_odds, axis=1) - np.log(len(centres))
        return moved.reshape(phi.shape), self._uphill(phi, moved.reshape(phi.shape)) - log_chance

    def _slab(self, rng: np.random.Generator, phi: Fields, number: int) -> Moved:
        """Reflect a slab of an ordered field, which puts a kink and an antikink on one of the longest axes.

        A sharp wall costs far more than one that has relaxed, so the walls are raised slowly. The result counts if
        they still stand where they were put, and it stands for all the places where they could have been put.
        On an axis that ends, one kink is enough. An antiperiodic one has a kink already.
        """
        centres, axis, side = self._terrain.centres, 1 + rng.choice(self._axes), max(phi.shape[1:])
        across = tuple(other for other in range(1, phi.ndim) if other != axis)
        centre = np.expand_dims(rng.choice(centres, len(phi)), tuple(range(1, phi.ndim)))

        def above(fields: Fields) -> np.ndarray:
            return (fields - centre).mean(across) > 0

        def kinks(signs: np.ndarray) -> np.ndarray:
            across_the_end = (signs[:, 0] != signs[:, -1]) ^ is_twisted
            return np.diff(signs).sum(1) + (0 if has_ends else across_the_end)

        is_twisted, has_ends = self._space.boundary[axis - 1] == ANTIPERIODIC, axis - 1 in self._space.walled_axes
        before = above(phi)
        ordered = kinks(before) == is_twisted
        if side == 1 or ordered.mean() < _MOSTLY_KINKED:
            return phi, np.zeros(len(phi))  # shares of 1, for which the audit drops the sector as not rare
        starts = 2 if has_ends else side
        first, width = rng.integers(starts, size=(len(phi), 1)), 1 + rng.integers(side // 2, size=(len(phi), 1))
        first = -first * width if has_ends else first
        inside = (np.arange(side) - first) % side < width
        slab = np.expand_dims(inside, across)
        sign, shift = np.where(slab, -1, 1), 2 * centre * slab
        arrays = (array.astype(np.float32) for array in (phi, sign, shift))
        label = -1 - number  # the audit's proposals take the labels from 0 up
        moved, work = on_chains(_raise_walls, self._problem, self._key, label, *arrays, self._tuning)
        stands = ordered & (above(moved) == before ^ inside).all(1) & np.isfinite(work)
        stands &= kinks(before ^ inside) > kinks(before)
        places = starts * (side // 2) * len(self._axes) * len(centres)
        return moved, np.where(stands, np.log(places) - work, -np.inf)


def _raise_walls(
    action: Action, key: PRNGKeyArray, phi: Array, sign: Array, shift: Array, tuning: Tuning
) -> tuple[Array, Array]:
    """Turn S(φ) into S(Tφ) in stages, with HMC in between, where Tφ = sign·φ + shift. Return Tφ and the work done.

    exp(−work) takes the place of exp(S(φ) − S(Tφ)) (Jarzynski, 1997).
    """
    # A soft field gives way at the first touch, so the early stages are the smallest.
    stages, leapfrogs = jnp.linspace(0, 1, _STAGES + 1) ** 3, tuning.leapfrogs(jnp.ones(len(phi), bool))

    def stage(k: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        phi, work = state

        def blend(phi: Array) -> Array:
            return (1 - stages[k]) * action(phi) + stages[k] * action(sign * phi + shift)

        phi, _ = trajectory(jax.random.fold_in(key, k), phi, Target(blend), tuning.step, leapfrogs)
        exact = phi.astype(float)
        return phi, work + (stages[k + 1] - stages[k]) * (action(sign * exact + shift) - action(exact))

    phi, work = jax.lax.fori_loop(0, _STAGES, stage, (phi, jnp.zeros(len(phi))))
    return sign * phi + shift, work
