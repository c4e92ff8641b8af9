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
from lattice_flows.records import entry_name
from lattice_flows.sampling.algorithms import bins_in_a_chain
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
_MAX_ENTRIES = 256  # of an observable; each is a series of its own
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
        values, power = with_fused_sums(self.backend, self._read, phi)
        entries = {
            entry_name(name, index): a[:, *index] for name, a in values.items() for index in np.ndindex(a.shape[1:])
        }
        return Measurement(entries, power)

    def _read(self, phi: Phi) -> Measurement:
        exact = phi.astype(float)
        action, virial = jax.jvp(self.action, (exact,), (exact,))
        batch = FieldBatch(phi, self.space, action, virial, {name: part(exact) for name, part in self.parts.items()})
        values = {entry.name: entry.of_fields(batch) for entry in self.standard}
        for name, function in self.own.items():
            values[name] = jax.vmap(lambda field, function=function: jnp.asarray(function(field), float))(exact)
            if not 0 < (size := values[name][0].size) <= _MAX_ENTRIES:
                raise ValueError(
                    f"the observable {name!r} returns {size} numbers for a field; the limit is {_MAX_ENTRIES}"
                )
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
    """What each chain has added up for the correlators and the profiles.

    `slice_totals` is `slice_power` as it stood at the end of each bin of draws. As a run grows, the bins double in
    length.
    """

    slice_power: Float[Any, "chain k"]
    mode_power: Float[Any, "chain *momentum"]
    mode_count: Any
    snapshots: dict[str, Any]  # as many of each
    slice_totals: Float[Any, "chain bin k"]  # NaN where it was not noted
    bin_draws: Any

    @classmethod
    def zeros(cls, instruments: Instruments, phi: np.ndarray) -> Sums:
        power, snapshots = jax.tree.map(lambda like: np.zeros(like.shape), jax.eval_shape(instruments.snapshot, phi))
        chains, modes = len(phi), max(instruments.space.shape) // 2 + 1
        totals = np.full((chains, bins_in_a_chain(chains), modes), np.nan)
        return cls(np.zeros((chains, modes)), power, np.zeros(chains, int), snapshots, totals, np.ones(chains, int))

    def plus(self, instruments: Instruments, slices: Array, phi: Array, numbers: Array, counted: Array) -> Sums:
        """Add the counted draws. `phi` holds every SPECTRUM_STRIDE-th of them, beginning with the first."""
        due, before = (counted & (numbers % SPECTRUM_STRIDE == 0))[::SPECTRUM_STRIDE], (self.mode_power, self.snapshots)

        def add(total: Array, terms: Array) -> Array:
            return _added_in_turn(total, terms.reshape(len(phi), *total.shape), due)[0]

        def with_new() -> Any:
            return jax.tree.map(add, before, instruments.snapshot(phi.reshape(-1, *phi.shape[2:])))

        is_always_due = len(numbers) >= SPECTRUM_STRIDE
        modes, snapshots = with_new() if is_always_due else jax.lax.cond(due[0], with_new, lambda: before)
        total, running = _added_in_turn(self.slice_power, slices, counted, with_each=True)
        return Sums(total, modes, self.mode_count + due.sum(), snapshots, *self._noted(running, numbers, counted))

    def _noted(self, running: Float[Array, "draw chain k"], numbers: Array, counted: Array) -> tuple[Array, Array]:
        """Return `slice_totals` and `bin_draws` after some draws, given the total after each."""
        bins, old_width = self.slice_totals.shape[1], self.bin_draws[0]
        width = jnp.maximum(1 << (64 - jax.lax.clz(jnp.maximum(numbers[-1], 0) // bins)), old_width)
        ends = width * jnp.arange(1, bins + 1)
        earlier = jnp.take(self.slice_totals, ends // old_width - 1, axis=1, mode="clip")
        later = jnp.take(running, ends - 1 - numbers[0], axis=0, mode="clip").swapaxes(0, 1)
        has_ended = ends <= numbers[counted.argmax()]
        return jnp.where(has_ended[:, None], earlier, later), jnp.full_like(self.bin_draws, width)


def _added_in_turn(total: Array, terms: Array, counted: Bool[Array, " draw"], *, with_each: bool = False) -> Any:
    """Add one draw at a time, so that rounding does not depend on where a run was cut.

    Return the total, and if asked, that after each draw.
    """

    def add(total: Array, draw: tuple[Array, Array]) -> tuple[Array, Array | None]:
        term, counts = draw
        total = select(counts, total + term, total)
        return total, total if with_each else None

    return jax.lax.scan(add, total, (terms, counted), unroll=steps_in_a_turn())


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
