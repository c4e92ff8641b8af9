"""Which tier of a multiscale flow the variance of log w comes from.

Two fields that share the noise of the first tiers differ in log w by twice the variance that the later tiers cause.
"""

import argparse
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from common import heading, row

import lattice_flows as lf
from lattice_flows.flows import multiscale
from lattice_flows.flows.base import accelerated

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("models", nargs="+", help="presets, model files or runs' folders")
parser.add_argument("--fields", type=int, default=2048)
args = parser.parse_args()
lf.use_all_cores(1)
normal, BATCH = multiscale.normal, 16


@jax.jit
def log_weight(flow, action, key, other_key, shared_rows):
    def spliced(backend, _, shape, dtype, skip):
        """A tier asks for its noise at once, and `skip` says at which row it begins."""
        return normal(backend, jnp.where(skip // BATCH < shared_rows, key, other_key), shape, dtype, skip)

    with mock.patch.object(multiscale, "normal", spliced):
        phi, log_q = flow._to_field(*flow._sample(key, BATCH))
    return -action(phi.astype(float)) - log_q


heading("Model", "10⁶ var(log w)/V", "From each tier, coarsest first (its sites)")
for name in args.models:
    model = lf.load_model(name)
    flow, action = accelerated(model.flow), model.theory.action_pytree()
    keys = jax.random.split(jax.random.key(0), (args.fields // BATCH, 2))
    with jax.enable_x64(True):
        ends = [tier.span.stop for tier in flow.tiers]
        weights = np.array([np.concatenate([log_weight(flow, action, *pair, end) for pair in keys]) for end in ends])
    later = np.r_[weights[-1].var(), ((weights - weights[-1]) ** 2).mean(1) / 2] * 1e6 / model.theory.volume
    shares = (f"{share:.1f} ({tier.count:,})" for share, tier in zip(-np.diff(later), flow.tiers, strict=True))
    row(f"`{name}`", f"{later[0]:.1f}", ", ".join(shares))
