"""Do 1σ and 2σ intervals cover exact values at their nominal rates, and are good runs trusted?"""

import argparse
import sys

import numpy as np
from common import heading, row
from scipy import stats

import lattice_flows as lf
import truth

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--seeds", type=int, default=200)
parser.add_argument("--algorithms", nargs="+", default=["flow", "mixed", "hmc"])
args = parser.parse_args()
lf.use_all_cores()

exact = truth.reference()
well = lf.train(lf.Phi4((4, 4), m2=-4, lam=8), progress=False)
lighter = lf.train(lf.Phi4((4, 4), m2=0.1, lam=0), steps=0, progress=False)
poorly = lf.train(lf.Phi4((4, 4), m2=1, lam=0), start_from=lighter, steps=0, progress=False)
affine = lf.train(well.theory, bijection="affine", progress=False)
CASES = {
    "4×4, lam 8": (well, "flow", exact[(4, 4), -4, 8]),
    "4×4, free, poor flow": (poorly, "flow", truth.free((4, 4), 1)),
    "4×4, free, poor flow, mixed": (poorly, "mixed", truth.free((4, 4), 1)),
    "4×4, free, HMC": (poorly.theory, "hmc", {k: v for k, v in truth.free((4, 4), 1).items() if k != "log_z"}),
    "4×4, lam 8, heavy tails, mixed": (affine, "mixed", exact[(4, 4), -4, 8]),
}
failures = 0
heading("Case", "ESS", "Trusted", "Observable", "Within 1σ (68.3%)", "Within 2σ (95.4%)")
for number, (title, (source, algorithm, values)) in enumerate(CASES.items()):
    if algorithm not in args.algorithms:
        continue
    seeds = range(number * args.seeds, (number + 1) * args.seeds)
    keys = {"algorithm": algorithm, "draws": 20_000, "fields": False, "progress": False}
    results = [lf.analyze(lf.sample(source, seed=seed, **keys)) for seed in seeds]
    trusted = np.mean([result.trusted for result in results])
    failures += trusted < 0.95
    for name, value in values.items():
        # An exact value's own error is far below the runs', and common to them all, so it is left out.
        pulls = np.array([truth.pull(r[name], np.ravel(value)[0]) for r in results if r.trusted and not r[name].reason])
        failures += len(pulls) < 0.95 * args.seeds
        covered = {sigmas: int((abs(pulls) < sigmas).sum()) for sigmas in (1, 2)}
        failures += any(
            stats.binomtest(k, len(pulls), 2 * stats.norm.cdf(s) - 1).pvalue < 2e-4 for s, k in covered.items()
        )
        ess = f"{results[0].diagnostics['ess']:.0%}" if algorithm != "hmc" else ""
        row(title, ess, f"{trusted:.1%}", name, *(f"{k / len(pulls):.1%}" for k in covered.values()))
sys.exit(f"{failures} checks failed" if failures else 0)
