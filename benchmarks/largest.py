"""How far a flow gets on lattices beyond the presets, when it grows from the nearest one. No audit is made."""

import argparse
import resource
import time

import jax
import numpy as np
from common import describe, heading, row

import lattice_flows as lf
from lattice_flows.flows.base import accelerated
from lattice_flows.theory.gaussian import fit_free_field
from lattice_flows.training import fit, reverse_kl
from lattice_flows.workflow.train import starting_flow

CASES = {  # the theory, what it grows from, steps, and proposals to judge by
    "16^4": ({"shape": (16,) * 4, "m2": -13.86, "lam": 48.3}, "phi4-4d-8", 600, 4096),
    "64^3": ({"shape": (64,) * 3, "kappa": 0.1923, "lam": 0.9}, "hopping-3d-32", 250, 1024),
    "1024^2": ({"shape": (1024, 1024), "m2": -4.0, "lam": 4.255}, "phi4-512", 50, 256),
}
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("names", nargs="*", default=list(CASES))
args = parser.parse_args()
lf.use_all_cores(1)


@jax.jit
def log_weights(flow, action, key):
    phi, log_q = flow.sample(key, 16)
    return -action(phi.astype(float)) - log_q


heading("Theory", "Planning, s", "Its memory, GB", "Steps", "Training, s", "var(log w)")
for name in args.names:
    keys, parent_name, steps, proposals = CASES[name]
    theory, parent = lf.Phi4(**keys), lf.load_model(parent_name)
    free, start = fit_free_field(theory), time.process_time()
    flow = starting_flow(free, parent.settings, parent)
    planned, memory = time.process_time(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    flow = accelerated(fit(flow, reverse_kl(theory.action_pytree()), steps=steps, batch=16, learning_rate=0.002)[0])
    seconds = time.process_time() - planned
    with jax.enable_x64(True):
        found = np.ravel([log_weights(flow, theory.action_pytree(), jax.random.key(k)) for k in range(proposals // 16)])
    figures = f"{seconds:.0f}", f"{found.var():.1f}"
    row(describe(keys), f"{planned - start:.0f}", f"{memory:.1f}", steps, *figures)
