"""Starting a flow from one that was trained at other couplings or on another lattice."""

import numpy as np

from lattice_flows.flows.base import Flow
from lattice_flows.flows.build import get_arrays, set_arrays
from lattice_flows.flows.checkerboard import Checkerboard
from lattice_flows.flows.conditioner import Conditioner
from lattice_flows.flows.coupling import TierCoupling
from lattice_flows.flows.multiscale import Multiscale


def transfer(old: Flow, new: Flow, *, scale: float) -> None:
    """Give `new` what `old` has learnt, for fields `scale` times as large. Their layers must have the same sizes."""
    new.scale[...] = old.scale[...] * scale
    if old.zero_mode is not None and new.zero_mode is not None and old.zero_mode.position == new.zero_mode.position:
        new.zero_mode.raw[...] = old.zero_mode.raw[...]
    if isinstance(old, Checkerboard) and isinstance(new, Checkerboard):
        _copy(old.conditioner, new.conditioner)
        new.spectrum.adopt(old.spectrum)
        return
    assert isinstance(old, Multiscale) and isinstance(new, Multiscale)
    # The coarse and final tiers have their own kind. Those between pair off from the finest, as far as they go.
    between, taught = list(new.tiers[1:-1])[::-1], list(old.tiers[1:-1])[::-1]
    pairs = [(taught[min(k, len(taught) - 1)], tier) for k, tier in enumerate(between) if taught]
    if len(old.tiers) > 1 and len(new.tiers) > 1:
        pairs.append((old.tiers[-1], new.tiers[-1]))
    for source, tier in [*pairs, (old.tiers[0], new.tiers[0])]:
        _transfer_tier(source, tier, signed=tier is new.tiers[0])


def _transfer_tier(old: TierCoupling, new: TierCoupling, *, signed: bool) -> None:
    ours, theirs = np.asarray(new.tier["offsets"][...]), np.asarray(old.tier["offsets"][...])
    if old.conditioner.own["taps"].shape[1] != new.conditioner.own["taps"].shape[1]:
        return  # a level of another width, which the smaller lattice did not have, starts afresh
    if new.pooled or np.array_equal(ours, theirs):
        _copy(old.conditioner, new.conditioner)
        return
    network, column = _match(ours, theirs)
    if signed:
        column = np.pad(np.where(column < 0, -1, column + 1), ((0, 0), (1, 0)))
    _copy(old.conditioner, new.conditioner, network, column)


def _match(ours: np.ndarray, theirs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each of our stencils, return their most alike, and where that has each of our neighbours, or −1.

    Stencils are compared in units of their own spacing, so a new coarser level learns from the one below it.
    """

    def reduced(offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        spacing = np.maximum(np.gcd.reduce(offsets.reshape(len(offsets), -1), axis=1), 1)
        return (offsets // spacing[:, None, None]).reshape(-1, offsets.shape[-1]), spacing

    (a, our_spacing), (b, their_spacing) = reduced(ours), reduced(theirs)
    points, kind = np.unique(np.concatenate([a, b]), axis=0, return_inverse=True)
    our_kind, their_kind = kind[: len(a)].reshape(ours.shape[:2]), kind[len(a) :].reshape(theirs.shape[:2])
    importance = points.any(1) / np.maximum((points**2).sum(1), 1)

    def profile(kinds: np.ndarray) -> np.ndarray:
        dense = np.zeros((len(kinds), len(points)))
        np.put_along_axis(dense, kinds, importance[kinds], axis=1)
        return dense / np.maximum(np.linalg.norm(dense, axis=1, keepdims=True), 1e-30)

    likeness = profile(our_kind) @ profile(their_kind).T - 1e-3 * abs(np.log2(our_spacing[:, None] / their_spacing))
    network = likeness.argmax(1)
    same = (our_kind[:, :, None] == their_kind[network][:, None]) & ours.any(-1, keepdims=True)
    return network, np.where(same.any(-1), same.argmax(-1), -1)


def _copy(
    old: Conditioner, new: Conditioner, network: np.ndarray | None = None, column: np.ndarray | None = None
) -> None:
    """Copy the weights, taking each network and each of its stencil's columns from the given place."""
    theirs, ours = get_arrays(old), get_arrays(new)
    count, neighbours = ours["linear"].shape
    network = np.minimum(np.arange(count), len(theirs["linear"]) - 1) if network is None else network
    if column is None:
        column = np.tile(
            np.where(np.arange(neighbours) < theirs["linear"].shape[1], np.arange(neighbours), -1), (count, 1)
        )
    learnt = {name: np.asarray(value)[network] for name, value in old.own_weights().items()}
    taps = np.take_along_axis(learnt["taps"], np.maximum(column, 0)[:, None], axis=2) * (column >= 0)[:, None]
    # A stencil that has lost some neighbours must still answer a uniform field as it did.
    lost = learnt["taps"][..., : theirs["linear"].shape[1]].sum(2, keepdims=True) - taps.sum(2, keepdims=True)
    spare = (ours["unit"][:, :neighbours] > ours["unit"].min()) | (column >= 0)
    taps += lost * (spare / np.maximum(spare.sum(1, keepdims=True), 1))[:, None]
    arrays = {name: value[network] if name.startswith(("own/", "spread")) else value for name, value in theirs.items()}
    arrays |= {"linear": taps[:, 0], "unit": ours["unit"], "own/taps": np.zeros_like(ours["own/taps"])}
    arrays["own/taps"][:, 1:, :neighbours] = taps[:, 1:] / ours["unit"][:, None, :neighbours]
    if not old.symmetric and not new.symmetric:
        arrays["own/taps"][..., -1] = theirs["own/taps"][network, :, -1]
    set_arrays(new, arrays)
