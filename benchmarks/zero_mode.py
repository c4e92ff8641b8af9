"""Flows that are not symmetric by construction, in the two-peaked phase, with and without the zero-mode bijection."""

import argparse

import numpy as np
from common import heading, row

import lattice_flows as lf

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--architecture", nargs="+", default=["checkerboard", "multiscale"])
parser.add_argument("--seeds", type=int, default=3)
parser.add_argument("--steps", type=int, default=600)
args = parser.parse_args()
lf.use_all_cores()

THEORY = lf.Phi4((20, 20), m2=-4.0, lam=3.5)
VARIANTS = {"none": {"zero_mode": False}} | {place: {"zero_mode_position": place} for place in ("latent", "field")}

heading("Architecture", "Zero-mode bijection", "Proposals with M > 0, by seed", "ESS, by seed", "Trusted")
for architecture in args.architecture:
    for title, keys in VARIANTS.items():
        shares, results = [], []
        for seed in range(args.seeds):
            common = {"seed": seed, "progress": False}
            model = lf.train(THEORY, architecture=architecture, symmetric=False, steps=args.steps, **keys, **common)
            ensemble = lf.sample(model, algorithm="flow", draws=20_000, **common)
            shares.append(np.mean(ensemble.read("proposals/magnetization") > 0))
            results.append(lf.analyze(ensemble))
        ess = [result.diagnostics["ess"] for result in results]
        cells = (", ".join(f"{value:.1%}" for value in values) for values in (shares, ess))
        row(architecture, title, *cells, f"{sum(result.trusted for result in results)} of {args.seeds}")
