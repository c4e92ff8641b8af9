"""The main job, from a file with only [theory] and a cold compilation cache, beside the one-file sketch."""

import sys
import tempfile

from common import HERE, heading, row, run, timed

THEORY = {"shape": [20, 20], "m2": -4.0, "lam": 4.807}

sketch = timed(sys.executable, HERE / "sketch.py")
with tempfile.TemporaryDirectory() as cache:
    cold, warm = (run(THEORY, cache=cache) for _ in range(2))

heading("Command", "ESS", "Trained after", "Whole command", "Over the sketch's", "Memory")
ess = float(sketch.out.splitlines()[-1].split()[1])
trained = sketch.out.splitlines()[-2].split()[2]
row("sketch", f"{ess:.1%}", f"{trained} s", f"{sketch.seconds:.0f} s", 1, f"{sketch.gigabytes:.1f} GB")
for name, job in {"cold cache": cold, "warm cache": warm}.items():
    times = f"{job.until('auditing'):.0f} s", f"{job.seconds:.0f} s", f"{job.seconds / sketch.seconds:.2f}"
    row(name, f"{job.json['diagnostics']['ess']:.1%}", *times, f"{job.gigabytes:.1f} GB")

ours = cold.json["diagnostics"]["effective_samples"] / cold.json["diagnostics"]["sampling_seconds"]
heading("Sampler", "Effective samples per second", "Our ratio")
row("lattice_flows", f"{ours:,.0f}", 1)
for peer in ("bijx", "hmc", "cluster"):
    theirs = float(timed(sys.executable, HERE / "peers.py", peer, THEORY["m2"], THEORY["lam"], *THEORY["shape"]).out)
    row(peer, f"{theirs:,.0f}", f"{ours / theirs:.3g}")
