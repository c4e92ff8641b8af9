"""Measuring the chains while they run, so that analysis needs no stored field."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float

from lattice_flows.device.mesh import precise
from lattice_flows.device.sizes import steps_in_a_turn
from lattice_flows.device.user_code import holds_user_code, wrapped
from lattice_flows.kernels.backend import Backend
from lattice_flows.kernels.choice import backend_for_sums
from lattice_flows.kernels.sums import with_fused_sums
from lattice_flows.sampling.moves.base import Phi, select
from lattice_flows.sampling.moves.hmc import Trajectory
from lattice_flows.sampling.moves.proposals import Proposals
from lattice_flows.sampling.results import Draws
from lattice_flows.theory import Action, Theory
from lattice_flows.theory.measurements import FieldBatch, mode_power, slice_power
from lattice_flows.theory.observables import Measured
from lattice_flows.theory.snapshots import Snapshots
from lattice_flows.theory.space import Space

SPECTRUM_STRIDE = 16
"""Draws between Fourier transforms of the whole field, which cost as much as a good part of a proposal."""
_ALIKE = 1e-5  # some sums are in float32

OwnObservables = Mapping[str, Callable[[Any], Any]]
"""A user's functions of one field."""


class Measurement(NamedTuple):
    observables: dict[str, Array]
    slice_power: Array


class Instruments(NamedTuple):
    """What is measured on each field."""

    action: Action
    parts: dict[str, Action]
    space: Space
    snapshots: Snapshots
    standard: tuple[Measured, ...]
    own: OwnObservables
    backend: Backend | None = None

    @classmethod
    def of(cls, theory: Theory, standard: Sequence[Measured], own: OwnObservables) -> Instruments:
        """A user's functions can hold anything, so their fused sums must first prove themselves."""
        own = {name: wrapped(function) for name, function in own.items()}
        plain = cls(theory.action_pytree(), theory.parts(), theory.space, Snapshots.of(theory), tuple(standard), own)
        fused = plain._replace(backend=backend_for_sums())
        is_ours = not fused.backend or not holds_user_code((plain.action, plain.own))
        return fused if is_ours or _read_alike(fused, plain, theory.trial_fields().astype(np.float32)) else plain

    @property
    def names(self) -> set[str]:
        return {entry.name for entry in self.standard} | set(self.own)

    def read(self, phi: Phi) -> Measurement:
        return with_fused_sums(self.backend, self._read, phi)

    def _read(self, phi: Phi) -> Measurement:
        exact = phi.astype(float)
        action, virial = jax.jvp(self.action, (exact,), (exact,))
        batch = FieldBatch(phi, self.space, action, virial, {name: part(exact) for name, part in self.parts.items()})
        values = {entry.name: entry.of_fields(batch) for entry in self.standard}
        for name, function in self.own.items():
            values[name] = jax.vmap(function)(exact).astype(float)
            if values[name].ndim != 1:
                raise ValueError(f"the observable {name!r} must return one number for a field")
        return Measurement(values, slice_power(phi, self.space))

    def snapshot(self, phi: Phi) -> tuple[Array, dict[str, Array]]:
        """Return the power of the fields' modes, and whatever else is added up only now and then."""
        return mode_power(phi, self.space), self.snapshots.taken(phi, self.space, self.action)


def _read_alike(fused: Instruments, plain: Instruments, phi: np.ndarray) -> bool:
    with precise():
        expected = jax.jit(lambda phi: plain.read(phi).observables)(phi)
        try:
            found = jax.jit(lambda phi: fused.read(phi).observables)(phi)
        except Exception:  # plain JAX could run them, so the fault is not the user's
            return False
        return all(np.allclose(found[name], expected[name], _ALIKE, _ALIKE, equal_nan=True) for name in expected)


class Sums(NamedTuple):
    """What each chain has added up for the correlators and the profiles."""

    slice_power: Float[Any, "chain k"]
    mode_power: Float[Any, "chain *momentum"]
    mode_count: Any
    snapshots: dict[str, Any]  # as many of each

    @classmethod
    def zeros(cls, instruments: Instruments, phi: np.ndarray) -> Sums:
        power, snapshots = jax.tree.map(lambda like: np.zeros(like.shape), jax.eval_shape(instruments.snapshot, phi))
        slices = np.zeros((len(phi), max(instruments.space.shape) // 2 + 1))
        return cls(slices, power, np.zeros(len(phi), int), snapshots)

    def plus(self, instruments: Instruments, slices: Array, phi: Array, numbers: Array, counted: Array) -> Sums:
        """Add the counted draws. `phi` holds every SPECTRUM_STRIDE-th of them, beginning with the first."""
        due, before = (counted & (numbers % SPECTRUM_STRIDE == 0))[::SPECTRUM_STRIDE], (self.mode_power, self.snapshots)

        def add(total: Array, terms: Array) -> Array:
            return _added_in_turn(total, terms.reshape(len(phi), *total.shape), due)

        def with_new() -> Any:
            return jax.tree.map(add, before, instruments.snapshot(phi.reshape(-1, *phi.shape[2:])))

        is_always_due = len(numbers) >= SPECTRUM_STRIDE
        modes, snapshots = with_new() if is_always_due else jax.lax.cond(due[0], with_new, lambda: before)
        return Sums(_added_in_turn(self.slice_power, slices, counted), modes, self.mode_count + due.sum(), snapshots)


def _added_in_turn(total: Array, terms: Array, counted: Bool[Array, " draw"]) -> Array:
    """Add one draw at a time, so that rounding does not depend on where a run was cut."""

    def add(total: Array, draw: tuple[Array, Array]) -> tuple[Array, None]:
        term, counts = draw
        return select(counts, total + term, total), None

    return jax.lax.scan(add, total, (terms, counted), unroll=steps_in_a_turn())[0]


def record_proposals(instruments: Instruments, proposals: Proposals, before: Measurement) -> tuple[Draws, Measurement]:
    """Record a step of the flow alone. A rejection repeats the measurement before it."""
    proposed = instruments.read(proposals.phi)
    held = jax.tree.map(proposals.held, proposed, before)
    draws = Draws(
        held.observables, _of_proposals(instruments, proposed, proposals), proposals.log_weight, proposals.accepted
    )
    return draws, held


def record_trajectory(
    instruments: Instruments, phi: Phi, trajectory: Trajectory, proposals: Proposals | None
) -> tuple[Draws, Measurement]:
    """Record one draw that began with the reference moves, and ended on the fields `phi`."""
    as_one_draw = partial(jax.tree.map, lambda array: array[None])
    held, accepted = as_one_draw(instruments.read(phi)), as_one_draw(trajectory.accepted)
    draws = Draws(held.observables, {}, jnp.full(accepted.shape, jnp.nan), accepted, accepted)
    if proposals is not None:
        draws = draws._replace(
            proposals=_of_proposals(instruments, instruments.read(proposals.phi), proposals),
            log_weight=proposals.log_weight,
            accepted=proposals.accepted,
            target_log_weight=as_one_draw(proposals.start_log_weight),
        )
    return draws, held


def _of_proposals(instruments: Instruments, proposed: Measurement, proposals: Proposals) -> dict[str, Array]:
    """These only cross-check the chains, so float32 will do, and the identities are left out."""
    names = [entry.name for entry in instruments.standard if entry.exact_mean is None]
    return {name: proposed.observables[name].reshape(proposals.source.shape).astype(jnp.float32) for name in names}
