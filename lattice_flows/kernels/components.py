"""The connected components of a graph, by a kernel that follows one pointer at a time.

Every node points at one with a lower number in its component, or at itself if it is the lowest that is known so far.
An edge joins two components by pointing the higher of their lowest nodes at the lower (Hoshen and Kopelman, 1976).
"""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Int

from lattice_flows.kernels.backend import Backend
from lattice_flows.kernels.numbers import Number, compute
from lattice_flows.kernels.program import Kernel, Memory, Numbers


def lowest_connected(backend: Backend, partners: Int[Array, "kind node"]) -> Int[Array, " node"]:
    """Return the lowest node in each one's component. A node has an edge to each partner, which may be itself."""
    nodes = partners.shape[1]
    shared = {"sizes": np.array([len(partners), nodes], np.int32), "partners": partners.ravel()}
    return backend.launch(_join, [1], shared=shared, summed={"parent": jnp.arange(nodes, dtype=np.int32)})[0]


def _join(kernel: Kernel, *, sizes: Memory, partners: Memory, parent: Memory) -> None:
    kinds, nodes = sizes[0], sizes[1]

    def climb(state: Numbers) -> Numbers:
        """Go up two steps, and shorten the way for next time."""
        node = state[1]
        parent[node] = higher = parent[parent[node]]
        return [parent[higher] < higher, higher]

    def lowest(node: Number) -> Number:
        near = parent[parent[node]]  # this is nearly always the end, so the processor can foresee the loop
        return kernel.repeat(climb, [parent[near] < near, near])[1]

    def one_edge(node: Number, partner: Number) -> None:
        ends = lowest(node), lowest(partner)
        parent[compute("max", *ends)] = parent[node] = parent[partner] = compute("min", *ends)

    def point_at_lowest(node: Number, _: Numbers) -> None:
        parent[node] = parent[parent[node]]  # all lower nodes do so already

    kernel.loop(kinds, lambda k, _: kernel.loop(nodes, lambda node, _: one_edge(node, partners[k * nodes + node])))
    kernel.loop(nodes, point_at_lowest)
