"""The whole command with only [theory] given, against the time in which the clusters of simd.c make as many samples.

No model was tuned to these theories. Each runs with an empty compilation cache, and again with the one that this left.
"""

import argparse
import tempfile
from pathlib import Path

from common import CLI, describe, heading, peer, row, run, timed

CASES = [  # with the draws that give about 2·10⁶, 5·10⁵ and 10⁵ effective samples
    ({"shape": (32, 32), "mu2": -1.26, "g": 1.0}, 2_600_000),
    ({"shape": (64, 64), "kappa": 0.3045, "lam": 0.1}, 720_000),
    ({"shape": (128, 128), "mu2": -0.72, "g": 0.5}, 200_000),
]
TOO_LARGE = [({"shape": (64, 64, 64), "kappa": 0.1923, "lam": 0.9}, 100_000)]
TOO_LARGE += [({"shape": (1024, 1024), "m2": -4.0, "lam": 4.255}, 100_000)]
SCAN = """[theory]
shape = [[8, 8], [16, 16], [32, 32], [64, 64]]
mu2 = [-1.20, -1.22, -1.24, -1.25, -1.26, -1.27, -1.28, -1.29, -1.31, -1.33]
g = 1.0
"""
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("parts", nargs="*", default=["runs", "scan"], help="runs, scan, or large, which takes hours")
parser.add_argument("--share", type=float, default=1, help="of the usual draws")
args = parser.parse_args()


def compare(theory, draws, cache, *, cold):
    words = [f"sample.draws={round(args.share * draws)}"]
    first, job = run(theory, *words, cache=cache) if cold else None, run(theory, *words, cache=cache)
    d = job.json["diagnostics"]
    theirs = d["effective_samples"] / peer("cluster", theory)
    ess = f"{d['ess']:.1%}" if d["algorithm"] != "hmc" else "no flow"
    seconds = (f"{s:.0f}" if s else "" for s in (job.until("sampling"), job.seconds, first and first.seconds, theirs))
    label = describe(theory) + ("" if d["trusted"] else " (not trusted)")
    row(label, ess, f"{d['effective_samples']:,.0f}", *seconds, f"{theirs / job.seconds:.2f}")


for part, cases in {"runs": CASES, "large": TOO_LARGE}.items():
    if part in args.parts:
        heading("Theory", "ESS", "Effective", "Samples after, s", "Whole, s", "Cold, s", "Clusters, s", "Ratio")
        for theory, draws in cases:
            with tempfile.TemporaryDirectory() as cache:
                compare(theory, draws, cache, cold=part == "runs")

if "scan" in args.parts:
    heading("Scan of 40 points", "Seconds", "Lowest ESS", "Trusted")
    with tempfile.TemporaryDirectory() as folder:
        (config := Path(folder) / "scan.toml").write_text(SCAN)
        for label in ("Cold", "Warm"):
            job = timed(*CLI, "scan", config, "--json", "--out", Path(folder) / label, cache=folder)
            points = job.json["points"]
            row(label, f"{job.seconds:.0f}", f"{min(p['ess'] for p in points):.1%}", sum(p["trusted"] for p in points))
