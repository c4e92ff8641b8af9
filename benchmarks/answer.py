"""The whole command with only [theory] given, against the time in which the clusters of simd.c make as many samples.

No model was tuned to these theories. Each runs with an empty compilation cache, and again with the one that this left.
"""

import argparse
import os
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from common import CLI, describe, heading, peer, row, run, timed

from lattice_flows.sampling.algorithms import CHAINS, DRAWS, HMC

CASES = [  # with the draws that give about 2·10⁶, 5·10⁵ and 10⁵ effective samples
    ({"shape": (32, 32), "mu2": -1.26, "g": 1.0}, 2_600_000),
    ({"shape": (64, 64), "kappa": 0.3045, "lam": 0.1}, 720_000),
    ({"shape": (128, 128), "mu2": -0.72, "g": 0.5}, 200_000),
]
TOO_LARGE = {
    "64^3": {"shape": (64, 64, 64), "kappa": 0.1923, "lam": 0.9},
    "1024^2": {"shape": (1024, 1024), "m2": -4.0, "lam": 4.255},
}
SCAN = """[theory]
shape = [[8, 8], [16, 16], [32, 32], [64, 64]]
mu2 = [-1.20, -1.22, -1.24, -1.25, -1.26, -1.27, -1.28, -1.29, -1.31, -1.33]
g = 1.0
"""
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("parts", nargs="*", default=["runs", "scan"], help="runs, scan, 64^3 or 1024^2")
parser.add_argument("--share", type=float, default=1, help="of the usual draws")
args = parser.parse_args()


def compare(theory, draws, cache):
    first, job = (run(theory, f"sample.draws={round(args.share * draws)}", cache=cache) for _ in range(2))
    d = job.json["diagnostics"]
    theirs = d["effective_samples"] / peer("cluster", theory)
    seconds = (f"{s:.0f}" for s in (job.until("sampling"), job.seconds, first.seconds, theirs))
    label = describe(theory) + ("" if d["trusted"] else " (not trusted)")
    row(label, f"{d['ess']:.1%}", f"{d['effective_samples']:,.0f}", *seconds, f"{theirs / job.seconds:.2f}")


def on_core(core, function, *arguments):
    os.sched_setaffinity(0, {core})  # of this thread, and so of the commands that it starts
    return function(*arguments)


def project(theory, chains=8, draws=128, warm_up=32):
    """A default run takes hours here. So a short one is timed on one core, and so are the clusters."""
    words = f"sample.chains={chains}", f"sample.draws={chains * draws}", f"sample.thermalization={warm_up}"
    cores = sorted(os.sched_getaffinity(0))
    with ThreadPoolExecutor(len(cores)) as pool:
        ours, rate = (
            pool.submit(on_core, cores[0], run, theory, *words),
            pool.submit(on_core, cores[-1], peer, "cluster", theory),
        )
    job = ours.result()
    d = job.json["diagnostics"]
    of_a_draw = d["sampling_seconds"] / (chains * (draws + warm_up))
    whole = job.seconds - d["sampling_seconds"] + of_a_draw * (DRAWS + CHAINS * HMC.thermalization(0))
    theirs, audit = DRAWS / (2 * d["tau_int"]) / rate.result(), job.until("compiling") - job.until("auditing")
    times = f"{whole:,.0f}", f"{audit / whole:.0%}", f"{job.gigabytes:.1f}", f"{theirs:,.0f}", f"{theirs / whole:.2f}"
    row(describe(theory), d["algorithm"], f"{d['tau_int']:.1f}", *times)
    print({name: str(estimate) for name, estimate in job.estimates.items()}, d["problems"], file=sys.stderr)


if "runs" in args.parts:
    heading("Theory", "ESS", "Effective", "Samples after, s", "Whole, s", "Cold, s", "Clusters, s", "Ratio")
    for theory, draws in CASES:
        with tempfile.TemporaryDirectory() as cache:
            compare(theory, draws, cache)

if large := [TOO_LARGE[part] for part in args.parts if part in TOO_LARGE]:
    heading("Theory", "Algorithm", "tau_int", "Default run, s", "Audit", "Memory, GB", "Clusters, s", "Ratio")
    for theory in large:
        project(theory)

if "scan" in args.parts:
    heading("Scan of 40 points", "Seconds", "Lowest ESS", "Trusted")
    with tempfile.TemporaryDirectory() as folder:
        (config := Path(folder) / "scan.toml").write_text(SCAN)
        for label in ("Cold", "Warm"):
            job = timed(*CLI, "scan", config, "--json", "--out", Path(folder) / label, cache=folder)
            points = job.json["points"]
            row(label, f"{job.seconds:.0f}", f"{min(p['ess'] for p in points):.1%}", sum(p["trusted"] for p in points))
