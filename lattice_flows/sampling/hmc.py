"""Hybrid Monte Carlo (Duane, Kennedy, Pendleton and Roweth, 1987) that tunes itself."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, PRNGKeyArray

from lattice_flows.flows import noise
from lattice_flows.sampling.state import Chains, select
from lattice_flows.theory.gaussian import FreeField
from lattice_flows.theory.lattice import batch_first, batch_last, site_sum
from lattice_flows.theory.measurements import Action

_ACCEPTANCE = 0.75
_SMALL_STEPS = 0.1  # the share of trajectories whose step is scaled down, by a factor uniform in (0, 1)
_MAX_LEAPFROGS = 48  # modes that are slower than this are moved sooner by clusters


class Tuning(NamedTuple):
    """The leapfrog step, and running moments of the slowest modes, which set the trajectory's length."""

    step: Float[Array, " chain"]
    zero_mode_mean: Float[Array, " chain"]  # of √V |M|
    slow_variance: Float[Array, "chain 2"]  # of that, and of the lowest momentum

    @classmethod
    def guess(cls, free: FreeField, chains: int) -> Tuning:
        spectrum = free.spectrum
        step = math.sqrt(spectrum.min()) * min(0.7, 1.5 * spectrum.size**-0.25)
        mean = abs(free.mean) * math.sqrt(spectrum.size)
        return cls(*(np.full((chains, *np.shape(a)), a) for a in (step, mean, [spectrum.max()] * 2)))  # type: ignore[arg-type]

    def leapfrogs(self, live: Bool[Array, " chain"]) -> Array:
        """Enough for a quarter period of the slowest mode. All chains of a device take as many."""
        length = 1.6 * jnp.sqrt(self.slow_variance.mean(0, where=live[:, None]).max())
        count = jnp.nan_to_num(length / self.step.mean(where=live))
        return jnp.clip(count, 2, _MAX_LEAPFROGS).round().astype(jnp.int32)


class HMCInfo(NamedTuple):
    accepted: Bool[Array, " chain"]
    probability: Float[Array, " chain"]


def hmc_step(key: PRNGKeyArray, phi: Array, action: Action, step: Array, leapfrogs: Array) -> tuple[Array, HMCInfo]:
    """Make one trajectory, with each chain's own step. One whose energy is not finite is rejected."""
    momentum_key, jitter_key, accept_key = jax.random.split(key, 3)
    start = batch_last(phi)
    # A fixed length would resonate with some modes. And where the potential is steeper than the step was tuned for,
    # far out in a tail or in a narrow well, only a much smaller step can ever leave.
    jitter, luck = jax.random.uniform(jitter_key, (2, len(step)), float)
    step = (step * (0.6 + 0.8 * jitter) * jnp.minimum(luck / _SMALL_STEPS, 1)).astype(start.dtype)
    force = jax.grad(lambda f: -action(batch_first(f)).sum())

    def leapfrog(_: Array, point: tuple[Array, Array]) -> tuple[Array, Array]:
        f, p = point
        p = p + step * force(f)
        return f + step * p, p

    momentum = noise.normal(momentum_key, start.shape, start.dtype)
    f, p = jax.lax.fori_loop(0, leapfrogs, leapfrog, (start + step / 2 * momentum, momentum))
    end = batch_first(f - step / 2 * p)

    def energy(phi: Array) -> Array:
        value = action(phi.astype(float))
        return jnp.where(jnp.isfinite(value), value, jnp.inf)

    gain = energy(phi) - energy(end) + site_sum((momentum - p) * (momentum + p)) / 2
    accepted = gain > -jax.random.exponential(accept_key, step.shape, float)
    return select(accepted, end, phi), HMCInfo(accepted, jnp.nan_to_num(jnp.exp(jnp.minimum(gain, 0))))


def adapt(tuning: Tuning, state: Chains, info: HMCInfo, rate: Array) -> Tuning:
    """Move the tuning towards what this trajectory suggests. A rate of 0, as after the warm-up, changes nothing.

    Each chain tunes its own step, so that one which a disordered start has thrown far out can come back.
    """
    zero_mode = abs(state.values["magnetization"]) * math.sqrt(state.phi[0].size)
    deviation = zero_mode - tuning.zero_mode_mean
    variance = jnp.stack([deviation**2, state.values["structure_factor"]], 1)
    return Tuning(
        tuning.step * jnp.exp(2 * rate * (info.probability - _ACCEPTANCE)),
        tuning.zero_mode_mean + rate * deviation,
        tuning.slow_variance + rate * (variance - tuning.slow_variance),
    )
