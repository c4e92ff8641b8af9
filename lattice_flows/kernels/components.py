"""The connected components of many graphs on the same sites, by a kernel that follows one pointer at a time.

A node is one site of one graph. It points at a node with a lower number in its component, or at itself if it is the
lowest that is known so far. An edge joins two components by pointing the higher of their lowest nodes at the lower
(Hoshen and Kopelman, 1976).
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Int

from lattice_flows.kernels.backend import Backend
from lattice_flows.kernels.numbers import INDEX, Number, compute, constant
from lattice_flows.kernels.program import Kernel, Memory, Numbers

_STRETCH = 64  # sites whose edges are listed at a time


def lowest_connected(
    backend: Backend, partners: Int[np.ndarray, "kind site"], edges: Sequence[Bool[Array, "site graph"]]
) -> Int[Array, " site*graph"]:
    """Return the lowest node in each one's component. Of each kind, `edges` says where a site joins its partner."""
    sites, graphs = edges[0].shape
    sizes = np.array([sites, graphs, -(-sites // _STRETCH)], np.int32)
    shared: dict[str, Any] = {"sizes": sizes, "partners": partners.T.astype(np.int32)}
    shared |= {f"edges{kind}": flags.ravel().astype(np.int32) for kind, flags in enumerate(edges)}
    listed = jnp.zeros((_STRETCH * graphs * len(edges), 2), np.int32)
    summed = {"parent": jnp.arange(sites * graphs, dtype=np.int32), "listed": listed}
    return backend.launch(_join, [1], shared=shared, summed=summed)[0]


def _join(kernel: Kernel, *, sizes: Memory, partners: Memory, parent: Memory, listed: Memory, **edges: Memory) -> None:
    sites, graphs, stretches, zero = sizes[0], sizes[1], sizes[2], constant(0, INDEX)

    def climb(state: Numbers) -> Numbers:
        """Go up two steps, and shorten the way for next time."""
        node = state[1]
        parent[node] = higher = parent[parent[node]]
        return [parent[higher] < higher, higher]

    def lowest(node: Number) -> Number:
        near = parent[parent[node]]  # this is nearly always the end, so the processor can foresee the loop
        return kernel.repeat(climb, [parent[near] < near, near])[1]

    def join(node: Number, partner: Number) -> None:
        ends = lowest(node), lowest(partner)
        parent[compute("max", *ends)] = parent[node] = parent[partner] = compute("min", *ends)

    def list_edges(site: Number, kind: int, flags: Memory, count: Number) -> Number:
        """Write down every pair, but count only those with an edge. That needs no branch, which would be a guess."""
        stop, shift = (site + 1) * graphs, (partners[site, kind] - site) * graphs

        def one_node(state: Numbers) -> Numbers:
            _, node, count = state
            listed[count] = [node, node + shift]
            return [node + 1 < stop, node + 1, count + flags[node]]

        return kernel.repeat(one_node, [zero < graphs, site * graphs, count])[2]

    def one_stretch(n: Number, _: Numbers) -> None:
        stop = ((n + 1) * _STRETCH).at_most(sites)

        def one_site(state: Numbers) -> Numbers:
            _, site, count = state
            for kind, flags in enumerate(edges.values()):
                count = list_edges(site, kind, flags, count)
            return [site + 1 < stop, site + 1, count]

        count = kernel.repeat(one_site, [zero < sites, n * _STRETCH, zero])[2]
        kernel.loop(count, lambda k, _: join(*listed[k]))

    def point_at_lowest(node: Number, _: Numbers) -> None:
        parent[node] = parent[parent[node]]  # all lower nodes do so already

    kernel.loop(stretches, one_stretch)
    kernel.loop(sites * graphs, point_at_lowest)
