"""Exact moves that cross the barriers at which HMC turns back.

Each takes fields as (chain, *lattice) and returns new ones. Sites and clusters are reflected about a centre, as
`theory.local` describes: about 0, which flips their sign, or about the midpoint of two wells, which exchanges those.
"""

import math
from collections.abc import Callable
from functools import partial, reduce

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Int, PRNGKeyArray

from lattice_flows.flows import noise
from lattice_flows.sampling.state import select
from lattice_flows.theory.landscape import Terrain, Wells
from lattice_flows.theory.lattice import batch_first, batch_last
from lattice_flows.theory.local import Fields, LocalAction, Offset, ahead, behind
from lattice_flows.theory.measurements import Action

Choice = Callable[[PRNGKeyArray, Fields, LocalAction, Array, Array], Bool[Array, "*lattice chain"]]
"""(key, fields, local action, centre, share of the candidates to try) -> the sites to reflect."""


def cross_barriers(key: PRNGKeyArray, phi: Array, action: Action, terrain: Terrain) -> Array:
    """Make every move once: single sites, clusters, a jump between wells, and a flip of the whole field."""
    moves = [partial(reflect, action=action, terrain=terrain, choose=choice) for choice in (single_sites, clusters)]
    moves += [] if terrain.wells is None else [partial(jump, action=action, wells=terrain.wells)]
    moves += [partial(flip_sign, action=action)]
    keys = jax.random.split(key, len(moves))
    # Written one after the other, XLA would fuse the moves, and compute each again for every neighbour in the next.
    return jax.lax.fori_loop(0, len(moves), lambda k, phi: jax.lax.switch(k, moves, keys[k], phi), phi)


def reflect(key: PRNGKeyArray, phi: Array, action: Action, terrain: Terrain, choose: Choice) -> Array:
    """Reflect the sites that `choose` picks.

    Its choice is in detailed balance with the local action. Where that is only a fit, accepting with what the fit
    leaves out restores the balance with the true one.
    """
    centre_key, share_key, choice_key, accept_key = jax.random.split(key, 4)
    local, f = terrain.local, batch_last(phi).astype(float)
    centre = jax.random.choice(centre_key, terrain.centres, (len(phi),))
    # The errors of a poor fit add up over the sites that move, so then anything from one site to all is tried.
    share = jnp.where(terrain.faithful, 1, phi[0].size ** -jax.random.uniform(share_key, (len(phi),), float))
    chosen = choose(choice_key, f, local, centre, share)
    moved = batch_first(jnp.where(chosen, 2 * centre - f, f)).astype(phi.dtype)
    if not local.fitted:
        return moved
    return _metropolis(accept_key, phi, moved, _gain(action, phi, moved) - _gain(local.action, phi, moved))


def single_sites(key: PRNGKeyArray, f: Fields, local: LocalAction, centre: Array, share: Array) -> Array:
    """Metropolis, on a random set of sites of which no two are linked: those that outrank all their neighbours."""
    rank_key, accept_key = jax.random.split(key)
    rank = jax.random.uniform(rank_key, (*f.shape[:-1], 1), jnp.float32)
    wins = [(rank > ahead(rank, offset)) & (rank > behind(rank, offset)) for offset in local.offsets]
    chance = share * jnp.exp(-jnp.maximum(local.site_costs(f, centre), 0).astype(jnp.float32))
    return reduce(jnp.logical_and, wins, noise.uniform(accept_key, f.shape) < chance)


def clusters(key: PRNGKeyArray, f: Fields, local: LocalAction, centre: Array, share: Array) -> Array:
    """Swendsen and Wang's update of the embedded Ising model (Brower and Tamayo, 1989).

    A link becomes a bond with probability 1 − exp(−cost). Each cluster of bonded sites is then reflected or not by a
    heat bath on its potential.
    """
    flip_key, *link_keys = jax.random.split(key, 1 + len(local.offsets))
    bonds = [
        noise.uniform(link_key, f.shape) > jnp.exp(-cost.astype(jnp.float32))
        for link_key, cost in zip(link_keys, local.link_costs(f, centre), strict=True)
    ]
    root = cluster_roots(bonds, local.offsets, f.shape)
    cost = jnp.zeros(f.size).at[root].add(local.potential_costs(f, centre), mode="promise_in_bounds")
    flips = noise.uniform(flip_key, f.shape) < share * jax.nn.sigmoid(-cost.reshape(f.shape).astype(jnp.float32))
    return _pick(flips, root)


def cluster_roots(bonds: list[Array], offsets: tuple[Offset, ...], shape: tuple[int, ...]) -> Int[Array, "..."]:
    """Return the lowest flat index in each entry's cluster.

    Every entry points at one with a lower index in its cluster. In each round, that one is re-pointed at the lowest
    that the entry sees across its bonds, and the pointers are followed. This takes about log V rounds on any
    cluster, where passing labels from neighbour to neighbour would take as many as the cluster is long.
    """
    size = math.prod(shape)

    def lowest_in_sight(root: Array) -> Array:
        seen = root
        for bond, offset in zip(bonds, offsets, strict=True):
            seen = jnp.minimum(seen, jnp.where(bond, ahead(root, offset), size))
            seen = jnp.minimum(seen, behind(jnp.where(bond, root, size), offset))
        return seen

    def merge(state: tuple[Array, Array]) -> tuple[Array, Array]:
        root, seen = state
        root = seen.ravel().at[root].min(seen, mode="promise_in_bounds").reshape(shape)
        for _ in range(2):
            root = _pick(root, root)
        return root, lowest_in_sight(root)

    first = lowest_in_sight(jnp.arange(size, dtype=jnp.int32).reshape(shape))
    first = _pick(first, first)
    return jax.lax.while_loop(lambda state: (state[0] != state[1]).any(), merge, (first, lowest_in_sight(first)))[0]


def jump(key: PRNGKeyArray, phi: Array, action: Action, wells: Wells) -> Array:
    """Offer to carry the whole field to another well."""
    step_key, accept_key = jax.random.split(key)
    moved, log_det = wells.carry(phi.astype(float), jax.random.randint(step_key, (len(phi),), 1, len(wells.means)))
    moved = moved.astype(phi.dtype)
    return _metropolis(accept_key, phi, moved, _gain(action, phi, moved) + log_det)


def flip_sign(key: PRNGKeyArray, phi: Array, action: Action) -> Array:
    """A heat bath between φ and −φ."""
    return select(_gain(action, phi, -phi) > jax.random.logistic(key, (len(phi),), float), -phi, phi)


def _gain(action: Action, old: Array, new: Array) -> Float[Array, " chain"]:
    """Return S(old) − S(new). A field whose action is not finite has no weight."""
    before, after = (action(phi.astype(float)) for phi in (old, new))
    return jnp.where(jnp.isfinite(after), jnp.where(jnp.isfinite(before), before - after, jnp.inf), -jnp.inf)


def _metropolis(key: PRNGKeyArray, old: Array, new: Array, log_ratio: Array) -> Array:
    return select(log_ratio > -jax.random.exponential(key, log_ratio.shape, float), new, old)


def _pick(values: Array, flat_index: Array) -> Array:
    return values.ravel().at[flat_index].get(mode="promise_in_bounds", wrap_negative_indices=False)
