"""Hybrid Monte Carlo (Duane, Kennedy, Pendleton and Roweth, 1987) that tunes itself, with a move between peaks."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, PRNGKeyArray

from lattice_flows.flows import noise
from lattice_flows.sampling.state import Chains, Target, select
from lattice_flows.theory.gaussian import FreeField
from lattice_flows.theory.lattice import batch_first, batch_last, site_sum

_ACCEPTANCE = 0.75
_MAX_LEAPFROGS = 400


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

    @property
    def leapfrogs(self) -> Array:
        """Enough for a quarter period of the slowest mode."""
        length = 1.6 * jnp.sqrt(self.slow_variance.mean(0).max())
        return jnp.clip(length / self.step.mean(), 3, _MAX_LEAPFROGS).round().astype(jnp.int32)


class HMCInfo(NamedTuple):
    accepted: Bool[Array, " chain"]
    probability: Float[Array, " chain"]


def hmc_step(key: PRNGKeyArray, state: Chains, target: Target, tuning: Tuning) -> tuple[Chains, HMCInfo]:
    """Make one trajectory, then offer φ → −φ. A trajectory whose energy is not finite is rejected."""
    momentum_key, jitter_key, accept_key = jax.random.split(key, 3)
    start = batch_last(state.phi)
    # A fixed length would resonate with some modes, and a fixed step would be unstable far out in the tails.
    step = (tuning.step * jax.random.uniform(jitter_key, tuning.step.shape, float, 0.6, 1.4)).astype(start.dtype)
    force = jax.grad(lambda f: -target.action(batch_first(f)).sum())

    def leapfrog(_: Array, point: tuple[Array, Array]) -> tuple[Array, Array]:
        f, p = point
        p = p + step * force(f)
        return f + step * p, p

    momentum = noise.normal(momentum_key, start.shape, start.dtype)
    f, p = jax.lax.fori_loop(0, tuning.leapfrogs, leapfrog, (start + step / 2 * momentum, momentum))
    end = batch_first(f - step / 2 * p)

    def action(phi: Array) -> Array:
        value = target.action(phi.astype(float))
        return jnp.where(jnp.isfinite(value), value, jnp.inf)

    bar, flip_bar = jax.random.logistic(accept_key, (2, len(step)), float)
    end_action = action(end)
    gain = state.action - end_action + site_sum((momentum - p) * (momentum + p)) / 2
    accepted = gain > jax.nn.log_sigmoid(bar)
    phi, current = select(accepted, (end, end_action), (state.phi, state.action))
    flips = current - action(-phi) > flip_bar  # a heat bath between the two signs
    info = HMCInfo(accepted, jnp.nan_to_num(jnp.exp(jnp.minimum(gain, 0))))
    return target.chains(select(flips, -phi, phi)), info


def adapt(tuning: Tuning, state: Chains, info: HMCInfo, rate: Array) -> Tuning:
    """Move the tuning towards what this trajectory suggests. A rate of 0, as after the warm-up, changes nothing."""
    zero_mode = abs(state.values["magnetization"]) * math.sqrt(state.phi[0].size)
    deviation = zero_mode - tuning.zero_mode_mean
    variance = jnp.stack([deviation**2, state.values["structure_factor"]], 1)
    return Tuning(
        tuning.step * jnp.exp(2 * rate * (info.probability.mean() - _ACCEPTANCE)),
        tuning.zero_mode_mean + rate * deviation,
        tuning.slow_variance + rate * (variance - tuning.slow_variance),
    )
