"""The main job, from a file with only [theory] and a cold compilation cache, and then with a warm one.

No shipped model is used, so this shows a whole training.
"""

import tempfile

from common import heading, peer, row, run

THEORY = {"shape": [20, 20], "m2": -4.0, "lam": 4.807}

with tempfile.TemporaryDirectory() as cache:
    cold, warm = (run(THEORY, "train.start_from=none", cache=cache) for _ in range(2))

heading("Compilation cache", "ESS", "Trained after", "Whole command", "Memory")
for name, job in {"Cold": cold, "Warm": warm}.items():
    times = f"{job.until('auditing'):.0f} s", f"{job.seconds:.0f} s"
    row(name, f"{job.json['diagnostics']['ess']:.1%}", *times, f"{job.gigabytes:.1f} GB")

ours = cold.json["diagnostics"]["effective_samples"] / cold.json["diagnostics"]["sampling_seconds"]
heading("Sampler", "Effective samples per second", "Our ratio")
row("lattice_flows", f"{ours:,.0f}", 1)
for name in ("bijx", "hmc", "cluster"):
    theirs = peer(name, THEORY)
    row(name, f"{theirs:,.0f}", f"{ours / theirs:.3g}")
