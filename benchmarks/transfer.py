"""Training time to a given ESS, from scratch and from another model. The length doubles until the ESS is reached."""

import time

import jax
import numpy as np
from common import describe, heading, row

import lattice_flows as lf
from lattice_flows.analysis.weights import ImportanceWeights
from lattice_flows.flows.build import build_flow
from lattice_flows.flows.transfer import transfer
from lattice_flows.theory.gaussian import fit_free_field
from lattice_flows.training import fit, reverse_kl

CASES = [
    (lf.Phi4((32, 32), m2=-4.0, lam=4.45), "phi4-32", 0.95),
    (lf.Phi4((64, 64), m2=-4.0, lam=4.398), "phi4-32", 0.8),
]
lf.use_all_cores()
draw = jax.jit(lambda flow, key: flow.sample(key, 64))


def until(ess, theory, flow, learning_rate):
    """Return the steps needed, and their seconds without compilation."""
    keys = {"loss": reverse_kl(theory.action_pytree()), "batch": 32 if theory.volume < 2048 else 16}
    fit(flow, steps=5, **keys)
    for steps in 50 * 2 ** np.arange(10):
        start = time.monotonic()
        trained, _ = fit(flow, steps=int(steps), learning_rate=learning_rate, **keys)
        seconds, samples = time.monotonic() - start, (draw(trained, jax.random.key(k)) for k in range(64))
        if (
            ImportanceWeights.of(-theory.action(np.asarray(phi)) - np.asarray(log_q) for phi, log_q in samples).ess
            >= ess
        ):
            return steps, seconds


heading("Theory", "ESS", "From scratch", "Started from", "With it", "Ratio")
for theory, name, ess in CASES:
    parent, free = lf.load_model(name), fit_free_field(theory)
    fresh, taught = (build_flow(free, seed=0, **parent.settings.flow.to_dict()) for _ in range(2))
    transfer(parent.flow, taught, scale=free.rms / parent.free.rms)
    results = until(ess, theory, fresh, 0.008), until(ess, theory, taught, 0.004)
    scratch, started = (f"{steps:,} steps, {seconds:.1f} s" for steps, seconds in results)
    row(describe(theory.to_dict()), f"{ess:.0%}", scratch, f"`{name}`", started, f"{results[0][1] / results[1][1]:.1f}")
