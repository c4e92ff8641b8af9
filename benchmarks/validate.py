"""Default runs against every reference value up to 32x32, the other two conventions, and the free theory.

With --defaults, theories that have no reference and played no part in tuning: does the default flow suit them?
"""

import argparse
import math
import sys

from common import describe, heading, row, run

import truth

CASES = [
    ({"shape": s, "m2": m2, "lam": lam}, v) for (s, m2, lam), v in truth.reference().items() if math.prod(s) <= 1024
]
CASES += [({"shape": s, "m2": 1.0, "lam": 0.0}, truth.free(s, 1.0)) for s in [(4, 4), (5, 5), (4, 6)]]
CASES += [
    (  # from the README of daschaich/2d_phi4 on GitHub
        {"shape": (32, 32), "mu2": -0.7, "g": 0.5},
        {"abs_magnetization": (0.4346, 0.0064), "action_density": (0.35903, 0.00098)},
    ),
    (  # from qxxmax/fewterm-systems on GitHub
        {"shape": (8, 8), "kappa": 0.2705, "lam": 0.022},
        {"abs_magnetization": (0.9142, 0.0018), "chi": (64 * 0.9868, 64 * 0.0030), "binder": (0.5131, 0.0010)},
    ),
]
UNTUNED = [
    {"shape": (997,), "m2": -2.5, "lam": 1.5},
    {"shape": (29, 34), "mu2": -0.1, "g": 0.06},
    {"shape": (27, 37), "kappa": 0.34, "lam": 1.1},
    {"shape": (30, 30), "m2": -12.0, "lam": 10.0},
    {"shape": (9, 10, 11), "kappa": 0.187, "lam": 1.1},
    {"shape": (5, 6, 5, 6), "m2": -0.8, "lam": 1.7},
]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--defaults", action="store_true")
parser.add_argument("--part", type=int, nargs=2, default=(0, 1), metavar=("K", "N"), help="every N-th case from K")
args = parser.parse_args()
cases, failures = [(theory, {}) for theory in UNTUNED] if args.defaults else CASES, 0

heading("Theory", "ESS", "Algorithm", "Seconds", "chi", "Largest pull", "Trusted")
for theory, values in cases[args.part[0] :: args.part[1]]:
    job = run(theory, *([] if args.defaults else ["sample.draws=400000"]))
    found = job.estimates
    pulls = {name: truth.pull(found[name], value) for name, value in (values or {"schwinger_dyson": 1.0}).items()}
    worst, d = max(pulls, key=lambda name: abs(pulls[name])), job.json["diagnostics"]
    passed = abs(pulls[worst]) < 4 and d["trusted"] and found["chi"].error < 0.01 * found["chi"].mean
    failures += not (passed and d["ess"] >= 0.8)
    cells = f"{d['ess']:.1%}", d["algorithm"], f"{job.seconds:.0f}", found["chi"], f"{pulls[worst]:+.1f} ({worst})"
    row(describe(theory), *cells, "yes" if d["trusted"] else f"no: {d['problems'][0]}")
sys.exit(f"{failures} theories failed" if failures else 0)
