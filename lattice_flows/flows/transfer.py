"""Starting a flow from one that was trained at other couplings or on another lattice.

Near a critical point all levels look alike, so each tier learns from the old tier at the same place, counted from the
finest. Middle tiers that the old lattice did not have learn from its coarsest middle one. From 32² to 64²:

    old   coarse     level 2       level 1   level 0   final
            │           │             │         │        │
    new   coarse   levels 3 and 2  level 1   level 0   final

A tier whose width differs from its teacher's starts afresh. In the others, each network takes the weights of the old
network whose stencil is most like its own, in units of the stencils' own spacing. Each tap goes to the neighbour at the
same offset, and those of neighbours that are gone are shared among the rest. The head is copied.
"""

from typing import Any, NamedTuple

import numpy as np

from lattice_flows.flows.base import Flow
from lattice_flows.flows.checkerboard import Checkerboard
from lattice_flows.flows.conditioner import Conditioner
from lattice_flows.flows.coupling import TierCoupling
from lattice_flows.flows.multiscale import Multiscale
from lattice_flows.flows.stencils import ABSENT
from lattice_flows.flows.zero_mode import ZeroMode

_SPACING_PENALTY = 1e-3  # for each factor of 2; it only decides between stencils that are otherwise equally alike


class Match(NamedTuple):
    """Where the new networks' weights come from."""

    network: np.ndarray  # (new network,): the old one
    column: np.ndarray  # (new network, neighbour): the same neighbour in the old one's stencil, or ABSENT
    present: np.ndarray  # (new network, neighbour): whether the new stencil has a site there


def transfer(old: Flow, new: Flow, *, scale: float) -> None:
    """Give `new` what `old` has learnt, for fields `scale` times as large. Their layers must have the same sizes."""
    new.scale[...] = old.scale[...] * scale
    if isinstance(old, Checkerboard) and isinstance(new, Checkerboard):
        _copy_zero_mode(old.zero_mode, new.zero_mode)
        _copy(old.conditioner, new.conditioner, _in_order(old.conditioner, new.conditioner))
        new.spectrum.adopt(old.spectrum)
        return
    assert isinstance(old, Multiscale) and isinstance(new, Multiscale)
    for old_phase, new_phase in zip(old.phases, new.phases, strict=False):
        _copy_zero_mode(old_phase.zero_mode, new_phase.zero_mode)
        _transfer_tier(old_phase.tier, old.geometries[0][...], new_phase.tier, new.geometries[0][...])
    for pupil, teacher in teachers(len(old.tiers), len(new.tiers)).items():
        if pupil:
            _transfer_tier(
                old.tiers[teacher], old.geometries[teacher][...], new.tiers[pupil], new.geometries[pupil][...]
            )


def _copy_zero_mode(old: ZeroMode | None, new: ZeroMode | None) -> None:
    if old is not None and new is not None and old.position == new.position:
        new.raw[...] = old.raw[...]


def teachers(old_tiers: int, new_tiers: int) -> dict[int, int]:
    """Return the number of the old tier that each new one learns from, if any does."""
    found = {0: 0}
    if old_tiers > 1 and new_tiers > 1:
        found[new_tiers - 1] = old_tiers - 1
    if old_tiers > 2:
        found |= {pupil: max(pupil + old_tiers - new_tiers, 1) for pupil in range(1, new_tiers - 1)}
    return found


def _transfer_tier(old: TierCoupling, old_geometries: Any, new: TierCoupling, new_geometries: Any) -> None:
    source, target = old.conditioner, new.conditioner
    old_offsets, new_offsets = np.asarray(old_geometries), np.asarray(new_geometries)
    if source.width != target.width:
        return
    if old.places and new.places:
        new.places.adopt(old.places)
    if not target.width or np.array_equal(old_offsets, new_offsets):
        _copy(source, target, _in_order(source, target))
        return
    network, column, present = match_stencils(old_offsets, new_offsets)
    if new.signed:  # the sign is the first column of both
        column = np.pad(np.where(column == ABSENT, ABSENT, column + 1), ((0, 0), (1, 0)))
        present = np.pad(present, ((0, 0), (1, 0)), constant_values=True)
    _copy(source, target, Match(network, column, present))


def _in_order(old: Conditioner, new: Conditioner) -> Match:
    """Match the first with the first, the second with the second, and so on."""
    networks, old_networks = new.linear.shape[0], old.linear.shape[0]
    same_place = np.where(np.arange(new.neighbours) < old.neighbours, np.arange(new.neighbours), ABSENT)
    column = np.tile(same_place, (networks, 1))
    return Match(np.minimum(np.arange(networks), old_networks - 1), column, column != ABSENT)


def match_stencils(old: np.ndarray, new: np.ndarray) -> Match:
    """Match geometries given as (network, neighbour, axis).

    A stencil is taken as a vector with the entry 1/distance² at each offset that it has. Two stencils are the more
    alike, the smaller the angle between those vectors.
    """
    (old_reduced, old_spacing), (new_reduced, new_spacing) = _in_own_spacing(old), _in_own_spacing(new)
    offsets, old_labels, new_labels = _labelled(old_reduced, new_reduced)
    entries = offsets.any(1) / np.maximum((offsets**2).sum(1), 1)  # an absent neighbour has the offset 0

    def unit_vectors(labels: np.ndarray) -> np.ndarray:
        vectors = np.zeros((len(labels), len(offsets)))
        np.put_along_axis(vectors, labels, entries[labels], axis=1)
        lengths = np.linalg.norm(vectors, axis=1, keepdims=True)
        return vectors / np.where(lengths > 0, lengths, 1)

    cosines = unit_vectors(new_labels) @ unit_vectors(old_labels).T
    network = (cosines - _SPACING_PENALTY * abs(np.log2(new_spacing[:, None] / old_spacing))).argmax(1)
    present = new.any(-1)
    same_offset = (new_labels[:, :, None] == old_labels[network][:, None]) & present[..., None]
    return Match(network, np.where(same_offset.any(-1), same_offset.argmax(-1), ABSENT), present)


def _labelled(old: np.ndarray, new: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return all distinct offsets, and the place in that list of each neighbour of the old and the new geometries."""
    old_rows, new_rows = (offsets.reshape(-1, offsets.shape[-1]) for offsets in (old, new))
    distinct, labels = np.unique(np.concatenate([old_rows, new_rows]), axis=0, return_inverse=True)
    return distinct, labels[: len(old_rows)].reshape(old.shape[:2]), labels[len(old_rows) :].reshape(new.shape[:2])


def _in_own_spacing(offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each geometry in units of its greatest common divisor, and that divisor."""
    spacing = np.maximum(np.gcd.reduce(offsets.reshape(len(offsets), -1), axis=1), 1)
    return offsets // spacing[:, None, None], spacing


def _copy(old: Conditioner, new: Conditioner, match: Match) -> None:
    """Lay the old matrices T out on the new stencils, and give the new conditioner those and all else."""
    learnt = old.whole_taps()[match.network]
    is_matched = match.column != ABSENT
    taps = np.take_along_axis(learnt, np.maximum(match.column, 0)[:, None], axis=2) * is_matched[:, None]
    # A stencil that has lost some neighbours must still answer a uniform field as it did.
    lost = learnt.sum(2, keepdims=True) - taps.sum(2, keepdims=True)
    shares = match.present / np.maximum(match.present.sum(1, keepdims=True), 1)
    new.adopt(old, match.network, (taps + lost * shares[:, None]).astype(taps.dtype))
