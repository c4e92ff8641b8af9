"""Reflections φ → 2c − φ of single sites and of clusters, at the costs that `theory.local` gives.

The centre c is 0, which flips the sign, or the midpoint of two wells, which exchanges those. Of a field with several
components, each chain reflects the one along a random direction.
"""

import math
from abc import abstractmethod
from functools import reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int, PRNGKeyArray

from lattice_flows.device.arrays import batch_first, batch_last, read_rows
from lattice_flows.kernels.backend import Backend, beats_xla
from lattice_flows.kernels.components import lowest_connected
from lattice_flows.kernels.maps import mapped
from lattice_flows.kernels.rows import uniform
from lattice_flows.sampling.algorithms import cluster_sweeps
from lattice_flows.sampling.moves.base import Move, Phi, Target, Turn, gain, passes, select
from lattice_flows.theory.lattice import Offset, ahead, behind
from lattice_flows.theory.local import LocalAction, SiteValues


class Mirror(NamedTuple):
    """What a reflection is chosen by."""

    local: LocalAction
    centre: Float[Array, " chain"]
    tilt: Float[Array, " chain"]
    share: Float[Array, " chain"]  # of the candidates that are to be tried
    backend: Backend | None

    def luck(self, key: PRNGKeyArray, f: SiteValues) -> Array:
        """Return a uniform random number for each site."""
        return uniform(self.backend, key, f.shape, jnp.float32)


class Reflection(Move):
    """Reflect the sites that `choose` picks, which it does in detailed balance with the local action.

    Where that action is only a fit, accepting with what the fit leaves out restores the balance with the true one.
    """

    @abstractmethod
    def choose(self, key: PRNGKeyArray, f: SiteValues, mirror: Mirror) -> Array:
        """Return a flag for each site."""

    def step(self, key: PRNGKeyArray, phi: Phi, state: None, target: Target, turn: Turn) -> tuple[Phi, None, None]:
        assert target.barriers is not None
        centre_key, share_key, choice_key, accept_key, direction_key = jax.random.split(key, 5)
        barriers, whole = target.barriers, batch_last(phi)
        f, tilt, is_vector = whole, jnp.ones(len(phi)), target.space is not None and target.space.is_vector
        if is_vector:
            direction = jax.random.normal(direction_key, whole.shape[-2:], float)
            direction /= jnp.linalg.norm(direction, axis=0)
            f, tilt = (whole * direction).sum(-2), direction[0]
        centre = jax.random.choice(centre_key, barriers.centres, (len(phi),))
        # The errors of a poor fit add up over the sites that move, so then anything from one site to all is tried.
        share = jnp.where(barriers.faithful, 1, phi[0].size ** -jax.random.uniform(share_key, (len(phi),), float))
        chosen = self.choose(choice_key, f, Mirror(barriers.local, centre, tilt, share, target.backend))
        reflected = jnp.where(chosen, 2 * centre - f.astype(float), f)
        moved = batch_first(whole + (reflected - f)[..., None, :] * direction if is_vector else reflected)
        moved = moved.astype(phi.dtype)
        if barriers.local.fitted:
            before, after = (barriers.local.action(batch_first(x.astype(float)), tilt) for x in (f, reflected))
            moved = select(passes(accept_key, gain(target, phi, moved) - (before - after)), moved, phi)
        return moved, None, None


class ReflectSites(Reflection):
    """Metropolis, on a random set of sites of which no two are linked: those that outrank all their neighbours."""

    name = "sites"

    def choose(self, key: PRNGKeyArray, f: SiteValues, mirror: Mirror) -> Array:
        def chance(f: SiteValues, centre: Array, tilt: Array) -> list[Array]:
            cost = mirror.local.site_costs(f.astype(float), centre, tilt)
            return [jnp.exp(-jnp.maximum(cost, 0).astype(jnp.float32))]

        rank_key, accept_key = jax.random.split(key)
        rank = jax.random.uniform(rank_key, (*f.shape[:-1], 1), jnp.float32)
        wins = [(rank > ahead(rank, offset)) & (rank > behind(rank, offset)) for offset in mirror.local.offsets]
        (chances,) = mapped(mirror.backend, chance, f, mirror.centre, mirror.tilt)
        passed = mirror.luck(accept_key, f) < mirror.share * chances
        return reduce(jnp.logical_and, wins, passed)


class ReflectClusters(Reflection):
    """Swendsen and Wang's update of the embedded Ising model (Brower and Tamayo, 1989).

    A link becomes a bond with probability 1 − exp(−cost). Each cluster of bonded sites is then reflected or not by a
    heat bath on its potential.
    """

    name = "clusters"

    def repeats(self, target: Target) -> int:
        return cluster_sweeps(target.space.volume) if target.space else 1

    def choose(self, key: PRNGKeyArray, f: SiteValues, mirror: Mirror) -> Array:
        def costs(f: SiteValues, centre: Array, tilt: Array) -> list[Array]:
            """Return the potential's, and for each offset the chance that its link stays without a bond."""
            f = f.astype(float)
            no_bond = [jnp.exp(-cost.astype(jnp.float32)) for cost in mirror.local.link_costs(f, centre)]
            return [mirror.local.potential_costs(f, centre, tilt), *no_bond]

        flip_key, *link_keys = jax.random.split(key, 1 + len(mirror.local.offsets))
        of_sites, *no_bond = mapped(mirror.backend, costs, f, mirror.centre, mirror.tilt)
        bonds = [mirror.luck(link_key, f) > chance for link_key, chance in zip(link_keys, no_bond, strict=True)]
        root = cluster_roots(bonds, mirror.local.offsets, f.shape, mirror.backend)
        cost = jnp.zeros(f.size).at[root].add(of_sites, mode="promise_in_bounds").reshape(f.shape)
        flips = mirror.luck(flip_key, f) < mirror.share * jax.nn.sigmoid(-cost.astype(jnp.float32))
        return read_rows(flips.ravel(), root)


def cluster_roots(
    bonds: list[Array], offsets: tuple[Offset, ...], shape: tuple[int, ...], backend: Backend | None = None
) -> Int[Array, "..."]:
    """Return the lowest flat index in each entry's cluster."""
    if not beats_xla(backend) or not bonds:
        return _roots_all_at_once(bonds, offsets, jnp.arange(math.prod(shape), dtype=jnp.int32).reshape(shape))
    sites = np.arange(math.prod(shape[:-1])).reshape(shape[:-1])
    partners = np.stack([ahead(sites, offset).ravel() for offset in offsets])
    return lowest_connected(backend, partners, [bond.reshape(sites.size, -1) for bond in bonds]).reshape(shape)


def _roots_all_at_once(bonds: list[Array], offsets: tuple[Offset, ...], index: Array) -> Array:
    """This is for a GPU, on which no entry can wait for the one before.

    Every entry points at one with a lower index in its cluster. In each round, that one is re-pointed at the lowest
    that the entry sees across its bonds, and the pointers are followed. This takes about log V rounds on any
    cluster, where passing labels from neighbour to neighbour would take as many as the cluster is long.
    """
    size, shape = index.size, index.shape

    def followed(root: Array) -> Array:
        return read_rows(root.ravel(), root)

    def lowest_in_sight(root: Array) -> Array:
        seen = root
        for bond, offset in zip(bonds, offsets, strict=True):
            seen = jnp.minimum(seen, jnp.where(bond, ahead(root, offset), size))
            seen = jnp.minimum(seen, behind(jnp.where(bond, root, size), offset))
        return seen

    def merge(state: tuple[Array, Array]) -> tuple[Array, Array]:
        root, seen = state
        root = seen.ravel().at[root].min(seen, mode="promise_in_bounds").reshape(shape)
        root = followed(followed(root))
        return root, lowest_in_sight(root)

    def unsettled(state: tuple[Array, Array]) -> Array:
        root, seen = state
        return (root != seen).any()

    first = followed(lowest_in_sight(index))
    return jax.lax.while_loop(unsettled, merge, (first, lowest_in_sight(first)))[0]
