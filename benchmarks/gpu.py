"""Everything on one GPU, in under eight minutes: the kernels' agreement, the presets, training, and the peers.

All jobs first run side by side, to compile. They are then timed one at a time. It fails if a check does.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

from common import HERE, heading, peer, row, run, shipped

from truth import of_preset, pull

DRAWS = {"phi4-20": 10**7, "phi4-32": 10**7, "phi4-64": 4 * 10**6, "phi4-128": 10**6, "phi4-3d-8": 10**7}
TRAINED = "phi4-128"
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--device", default="gpu", help="cpu tries this script out; give a small --share too")
parser.add_argument("--share", type=float, default=1, help="of the usual draws and steps")
args = parser.parse_args()
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # the jobs share the card while they compile
start, cache, failures = time.monotonic(), tempfile.TemporaryDirectory(), []


def sampling(name, draws, *words):
    chains = "sample.chains=128"  # as in a long run, so that a short one compiles the same program
    return run(*shipped(name), f"sample.draws={draws}", chains, *words, "--device", args.device, cache=cache.name)


def training(steps):
    words = "train.start_from=phi4-64", f"train.steps={steps}", f"sample.draws={round(args.share * 10**5)}"
    return run(TRAINED, *words, "--device", args.device, cache=cache.name)


def kernel_tests():
    """The tests of the kernels against plain JAX, on this card."""
    tests = [sys.executable, "-m", "pytest", "-q", "-n", "4", "-m", "", HERE.parent / "tests" / "kernels"]
    platform = {"JAX_PLATFORMS": "cuda" if args.device == "gpu" else "cpu"}
    return subprocess.run(tests, env=os.environ | platform, capture_output=True, text=True)


with ThreadPoolExecutor(len(DRAWS) + 2) as pool:
    tested, cold_training = pool.submit(kernel_tests), pool.submit(training, 5)
    cold = dict(zip(DRAWS, pool.map(sampling, DRAWS, [round(args.share * 10**5)] * len(DRAWS)), strict=True))
print("Tests of the kernels:", tested.result().stdout.splitlines()[-1])
failures += [tested.result().stdout] * bool(tested.result().returncode)

heading("Preset", "Draws", "Effective/s", "Without fields", "Largest pull", "First start, s", "Later, s")
rates = {}
for name, draws in DRAWS.items():
    job, bare = (sampling(name, round(args.share * draws), f"sample.fields={kept}") for kept in ("true", "false"))
    found = [one.json["diagnostics"] for one in (job, bare)]
    rates[name], without = (d["effective_samples"] / d["sampling_seconds"] for d in found)
    known = of_preset(name, job.json["theory"])
    pulls = [abs(pull(job.estimates[key], value)) for key, value in known.items() if key in job.estimates]
    waits = (f"{one.until('sampling'):.0f}" for one in (cold[name], job))
    worst = f"{max(pulls):.1f}" if pulls else ""
    row(f"`{name}`", f"{found[0]['draws']:,}", f"{rates[name]:,.0f}", f"{without:,.0f}", worst, *waits)
    failures += [f"{name} is wrong or not trusted"] * (max(pulls, default=0) > 4 or not found[0]["trusted"])
    failures += [line for _, line in cold[name].log if "fused kernels" in line]

heading("Trained", "Steps", "ESS", "First start, s", "Later, s", "Training, s", "Audit, s")
steps = round(args.share * 3000)
job = training(steps)
begun, ended, audited = (job.until(word) for word in ("training", "auditing", "the flow has"))
times = (
    f"{seconds:.0f}" for seconds in (cold_training.result().until("training"), begun, ended - begun, audited - ended)
)
row(f"`{TRAINED}`", steps, f"{job.json['diagnostics']['ess']:.1%}", *times)

heading("Peer at 32²", "Effective/s", "Our ratio")
for name in ("hmc", "overrelaxation"):
    theirs = peer(name, {"shape": (32, 32), "m2": -4, "lam": 4.572})
    row(name, f"{theirs:,.0f}", f"{rates['phi4-32'] / theirs:.3g}")
print(f"\n{time.monotonic() - start:.0f} s in all")
sys.exit("\n".join(failures) or 0)
