"""The checkerboard flow's plan: the even and the odd sublattice, and what each site sees of the other one."""

from typing import NamedTuple

import numpy as np

from lattice_flows.theory.lattice import Shape, coordinates, offsets_by_distance, site_index


class Halves(NamedTuple):
    """Both sublattices are padded to one number of rows. A missing neighbour points at an extra row of zeros."""

    sites: np.ndarray  # (parity, row)
    stencil: np.ndarray  # (parity, neighbour, row): rows of the other parity
    filled: np.ndarray  # (parity, row): false for the rows that the smaller parity leaves over
    offsets: np.ndarray  # (neighbour, axis)

    @property
    def row_of_site(self) -> np.ndarray:
        """Where each site lies when the odd parity's rows follow the even one's."""
        return np.flatnonzero(self.filled)[np.argsort(self.sites[self.filled])]


def plan_halves(shape: Shape, neighbours: int) -> Halves:
    """Give each site the nearest sites of the other parity."""
    points, offsets = coordinates(shape), offsets_by_distance(shape)
    if any(side % 2 and side > 1 for side in shape):
        # Across an odd side the parities do not alternate, so any offset may reach the other parity.
        offsets = offsets[1 : 2 * neighbours + 1]
    else:
        offsets = offsets[offsets.sum(1) % 2 == 1][:neighbours]
    offsets = offsets if len(offsets) else points[:1]  # a lone site sees only the zeros

    parity = points.sum(1) % 2
    counts = np.bincount(parity, minlength=2)
    rows = counts.max()
    filled = np.arange(rows) < counts[:, None]
    sites, row_in_parity = np.zeros((2, rows), int), np.zeros(len(points), int)
    sites[filled] = np.argsort(parity, kind="stable")
    row_in_parity[sites[filled]] = np.nonzero(filled)[1]

    near = site_index(points[sites][:, None] + offsets[:, None], shape)
    of_other_parity = parity[near] != np.arange(2)[:, None, None]
    return Halves(sites, np.where(of_other_parity, row_in_parity[near], rows), filled, offsets)
