"""A sweep: every site in turn is replaced by a function of itself and its neighbours."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from lattice_flows.device.arrays import read_rows
from lattice_flows.kernels.backend import Backend, beats_xla
from lattice_flows.kernels.numbers import Number
from lattice_flows.kernels.program import Kernel, Memory, Numbers
from lattice_flows.kernels.unrolling import apply

OnSites = Float[Array, "site batch"]
Update = Callable[[Array, Array, Array, Array], Array]
"""Gives one site's new value, from its old one, its neighbours' values, its constants and its random number."""


class Graph(NamedTuple):
    neighbours: Int[np.ndarray, "site neighbour"]
    colours: Int[np.ndarray, " site"]  # which are swept in rising order; no two neighbours have the same


def swept(
    backend: Backend | None,
    update: Update,
    graph: Graph,
    constants: Float[Array, "#site k"],
    f: OnSites,
    luck: OnSites,
) -> OnSites:
    """Return the fields after one sweep. A kernel takes one site at a time, and XLA all those of one colour."""
    order = np.argsort(graph.colours, kind="stable")
    table = np.column_stack([order, graph.neighbours[order]]).astype(np.int32)  # a site, and then its neighbours
    if beats_xla(backend):
        shared = {"count": np.array([len(table)], np.int32), "table": table, "constants": constants}
        body = _Sweep(update, sites_differ=len(constants) > 1)
        return backend.launch(body, [1], shared=shared, read={"luck": luck}, changed={"f": f})[0]

    def one_colour(f: OnSites, rows: Array) -> tuple[OnSites, None]:
        sites, of_all_fields = rows[:, 0], jax.vmap(update, (0, 1, None, 0))
        arguments = read_rows(f, sites), read_rows(f, rows[:, 1:]), constants[sites % len(constants)]
        return f.at[sites].set(jax.vmap(of_all_fields)(*arguments, read_rows(luck, sites))), None

    # A smaller colour repeats some of its sites, which then get the same value twice.
    groups = np.split(table, np.flatnonzero(np.diff(graph.colours[order])) + 1)
    shape = max(map(len, groups)), table.shape[1]
    return jax.lax.scan(one_colour, f, jnp.array([np.resize(group, shape) for group in groups]))[0]


@dataclass(frozen=True)
class _Sweep:
    update: Update
    sites_differ: bool

    def __call__(
        self, kernel: Kernel, *, count: Memory, table: Memory, constants: Memory, luck: Memory, f: Memory
    ) -> None:
        def one_site(n: Number, _: Numbers) -> None:
            site, *neighbours = table[n]
            near = np.array([f[neighbour] for neighbour in neighbours], object)
            own = constants[site if self.sites_differ else 0]
            f[site] = apply(kernel, self.update, f[site], near, own, luck[site])

        kernel.loop(count[0], one_site)
