"""Hybrid Monte Carlo (Duane, Kennedy, Pendleton and Roweth, 1987) that tunes itself.

With unit mass, a mode of variance σ² swings with the period 2πσ. So the stiffest mode limits the leapfrog's step, and
the slowest sets the trajectory's length: a quarter of its period takes it to an independent value.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, PRNGKeyArray

from lattice_flows.device.arrays import batch_first, batch_last, site_sum
from lattice_flows.kernels.maps import repeated
from lattice_flows.kernels.rows import normal
from lattice_flows.sampling.moves.base import Move, Phi, Target, Turn, passes, select
from lattice_flows.theory.gaussian import FreeField
from lattice_flows.theory.measurements import magnetization2, structure_factor
from lattice_flows.theory.space import Space

_ACCEPTANCE = 0.75  # a little above the best value for a Gaussian, 0.65, since φ⁴ is stiffer in its tails
_QUARTER_PERIOD = 1.6  # about π/2, in units of σ
_SMALL_STEPS = 0.1  # the share of trajectories whose step is scaled down, by a factor uniform in (0, 1)
_MAX_LEAPFROGS = 48  # modes that are slower than this are moved sooner by clusters


class Tuning(NamedTuple):
    """The leapfrog step, and running moments of the slowest modes."""

    step: Float[Array, " chain"]
    zero_mode_mean: Float[Array, " chain"]  # of √V |M|
    slow_variance: Float[Array, "chain 2"]  # of that, and of the lowest momentum

    def leapfrogs(self, live: Bool[Array, " chain"]) -> Array:
        """Return the steps in a trajectory. All chains of a device take as many."""
        length = _QUARTER_PERIOD * jnp.sqrt(self.slow_variance.mean(0, where=live[:, None]).max())
        count = jnp.nan_to_num(length / self.step.mean(where=live))
        return jnp.clip(count, 2, _MAX_LEAPFROGS).round().astype(jnp.int32)


class Trajectory(NamedTuple):
    accepted: Bool[Array, " chain"]
    probability: Float[Array, " chain"]
    space: Space | None  # in which `adapt` measures the slowest modes


class HybridMonteCarlo(Move):
    name = "hmc"

    def init(self, free: FreeField | None, chains: int) -> Tuning:
        """Guess from the free field. For a fixed acceptance, the step must fall as V^(−1/4).

        The factors, found by trial, only spare the warm-up some of its tuning.
        """
        assert free is not None
        spectrum = free.spectrum
        step = math.sqrt(spectrum.min()) * min(0.7, 1.5 * (free.components * spectrum.size) ** -0.25)
        zero_mode = abs(free.mean) * math.sqrt(spectrum.size)
        arrays = np.full(chains, step), np.full(chains, zero_mode), np.full((chains, 2), spectrum.max())
        return Tuning(*arrays)  # type: ignore[arg-type]

    def step(
        self, key: PRNGKeyArray, phi: Phi, state: Tuning, target: Target, turn: Turn
    ) -> tuple[Phi, Tuning, Trajectory]:
        phi, info = trajectory(key, phi, target, state.step, state.leapfrogs(turn.live))
        return phi, state, info

    def adapt(self, state: Tuning, phi: Phi, info: Trajectory, rate: Array) -> Tuning:
        """Each chain tunes its own step, so that one which a disordered start has thrown far out can come back.

        A change of the step moves the acceptance by about half as much, hence the factor 2.
        """
        space = info.space or Space(phi.shape[1:])
        deviation = jnp.sqrt(magnetization2(phi, space) * space.volume) - state.zero_mode_mean
        variance = jnp.stack([deviation**2, structure_factor(phi, space) / space.components], 1)
        return Tuning(
            state.step * jnp.exp(2 * rate * (info.probability - _ACCEPTANCE)),
            state.zero_mode_mean + rate * deviation,
            state.slow_variance + rate * (variance - state.slow_variance),
        )


def trajectory(key: PRNGKeyArray, phi: Phi, target: Target, step: Array, leapfrogs: Array) -> tuple[Phi, Trajectory]:
    """Make one trajectory, with each chain's own step. One whose energy is not finite is rejected."""
    momentum_key, jitter_key, accept_key = jax.random.split(key, 3)
    start = batch_last(phi)
    # A fixed length would resonate with some modes, so the step varies by ±40%. And where the potential is steeper than
    # the step was tuned for, far out in a tail or in a narrow well, only a much smaller step can ever leave.
    jitter, luck = jax.random.uniform(jitter_key, (2, len(step)), float)
    step = (step * (0.6 + 0.8 * jitter) * jnp.minimum(luck / _SMALL_STEPS, 1)).astype(start.dtype)
    force = jax.grad(lambda f: -target.action(batch_first(f)).sum())

    def leapfrog(f: Array, p: Array, step: Array) -> tuple[Array, Array]:
        p = p + step * force(f)
        return f + step * p, p

    momentum = normal(target.backend, momentum_key, start.shape, start.dtype)
    f, p = repeated(target.backend, leapfrogs, leapfrog, (start + step / 2 * momentum, momentum), step)
    end = batch_first(f - step / 2 * p)

    def potential_energy(phi: Phi) -> Array:
        value = target.exact_action(phi)
        return jnp.where(jnp.isfinite(value), value, jnp.inf)

    energy_lost = potential_energy(phi) - potential_energy(end) + site_sum((momentum - p) * (momentum + p)) / 2
    accepted = passes(accept_key, energy_lost)
    probability = jnp.nan_to_num(jnp.exp(jnp.minimum(energy_lost, 0)))
    return select(accepted, end, phi), Trajectory(accepted, probability, target.space)
