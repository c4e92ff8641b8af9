"""The interface of a move, and what all moves share.

A move is a pure function of fields given as (chain, *field), which the sampler compiles. It knows nothing of
measurements or files. A field whose action is not finite has no weight: no move goes to one, and the
reference moves may leave one.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import partial
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, PRNGKeyArray

from lattice_flows.device.arrays import batch_first, batch_last
from lattice_flows.kernels.backend import Backend
from lattice_flows.kernels.sums import with_fused_sums
from lattice_flows.theory import Action
from lattice_flows.theory.gaussian import FreeField
from lattice_flows.theory.landscape import Barriers
from lattice_flows.theory.space import Space

Phi = Float[Array, "chain *field"]


class Target(NamedTuple):
    """What the moves know of the theory. The reference moves use the barriers, and proposals the flow."""

    action: Action
    barriers: Barriers | None = None
    flow: Any = None
    backend: Backend | None = None
    space: Space | None = None

    def exact_action(self, phi: Phi) -> Float[Array, " chain"]:
        """Return S in float64, as a Metropolis test needs it. Unlike `action`, this cannot be differentiated."""
        return with_fused_sums(self.backend, lambda phi: self.action(phi.astype(float)), phi)


class Turn(NamedTuple):
    """The circumstances of one step."""

    active: Bool[Array, " draw"]  # the draws to make; only the flow alone makes several in one step
    live: Bool[Array, " chain"]  # false for copies that only fill a device
    tuning_rate: Array  # how far `adapt` may move a state, from 0 to 1; it is 0 after the warm-up


class Move(ABC):
    """A move's state is None, or a pytree of arrays that begin with the chain. Files store it under `name`."""

    name: ClassVar[str]

    def init(self, free: FreeField | None, chains: int) -> Any:
        """Return the state to start with, in NumPy. The reference moves get the free field nearest to the theory."""
        return None

    @abstractmethod
    def step(self, key: PRNGKeyArray, phi: Phi, state: Any, target: Target, turn: Turn) -> tuple[Phi, Any, Any]:
        """Return the new fields, the new state, and a record of what happened, which may be None."""

    def adapt(self, state: Any, phi: Phi, info: Any, rate: Array) -> Any:
        """Return the state moved towards what the step's record suggests. A rate of 0 must change nothing."""
        return state

    def repeats(self, target: Target) -> int:
        """Return how often an `InTurn` makes this move in one draw; 0 if it has nothing to do for this theory."""
        return 1


class InTurn(Move):
    """Several moves, one after the other, each adapted right after its step. Their records are dropped.

    Those that repeat take turns. They are compiled apart. Were they written in a row, XLA would fuse them, and compute
    each again for every neighbour in the next.
    """

    name = "in_turn"

    def __init__(self, *moves: Move) -> None:
        self.moves: Sequence[Move] = moves

    def init(self, free: FreeField | None, chains: int) -> dict[str, Any]:
        return {move.name: move.init(free, chains) for move in self.moves}

    def step(self, key: PRNGKeyArray, phi: Phi, state: Any, target: Target, turn: Turn) -> tuple[Phi, Any, None]:
        def make(move: Move, key: PRNGKeyArray, f: Array, states: dict[str, Any]) -> tuple[Array, dict[str, Any]]:
            phi, own_state, info = move.step(key, batch_first(f), states[move.name], target, turn)
            return batch_last(phi), states | {move.name: move.adapt(own_state, phi, info, turn.tuning_rate)}

        moves = [move for move in self.moves if move.repeats(target)]
        branches = [partial(make, move) for move in moves]
        repeats = [move.repeats(target) for move in moves]
        order = jnp.asarray([k for lap in range(max(repeats)) for k, count in enumerate(repeats) if lap < count])
        keys = jax.random.split(key, len(order))
        f, state = jax.lax.fori_loop(  # in our own layout, since transpositions do not cancel across a branch
            0, len(order), lambda k, last: jax.lax.switch(order[k], branches, keys[k], *last), (batch_last(phi), state)
        )
        return batch_first(f), state, None


def select(choice: Bool[Array, " #chain"], new: Array, old: Array) -> Array:
    """Take each chain's entries from `new` where it is chosen, and from `old` elsewhere."""
    return jnp.where(jnp.reshape(choice, (-1,) + (1,) * (new.ndim - 1)), new, old)


def gain(target: Target, old: Phi, new: Phi) -> Float[Array, " chain"]:
    """Return S(old) − S(new)."""
    before, after = target.exact_action(old), target.exact_action(new)
    return jnp.where(jnp.isfinite(after), jnp.where(jnp.isfinite(before), before - after, jnp.inf), -jnp.inf)


def passes(key: PRNGKeyArray, log_ratio: Float[Array, " chain"]) -> Bool[Array, " chain"]:
    """Return True with probability min(1, exp(log_ratio)): the Metropolis test."""
    return log_ratio > -jax.random.exponential(key, log_ratio.shape, float)
