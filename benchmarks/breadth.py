"""Time every stage through the command line and the API: all families on both architectures, then large lattices.

Each core runs one job at a time with a cold compilation cache, so the times are those of one busy core.
"""

import argparse
import itertools
import json
import math
import os
import queue
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from common import heading, row, run, timed

import lattice_flows as lf
import truth
from lattice_flows.bijections.families import FAMILY_NAMES

COMBINATIONS = list(itertools.product(("multiscale", "checkerboard"), FAMILY_NAMES))
PARTS = {
    "small": [((4, 4), *combination) for combination in COMBINATIONS],
    "medium": [((24, 24), *combination) for combination in COMBINATIONS],
    "large": [(shape, "multiscale", "rational") for shape in [(256, 256), (32, 32, 32), (64, 64), (63, 65), (16,) * 3]],
}


def seconds_of(function):
    function()
    start = time.monotonic()
    function()
    return time.monotonic() - start


def through_the_api(folder):
    """Seconds for a draw, for the log_prob of a field, and for the analysis."""
    lf.use_all_cores()
    model, stored = lf.load_model(folder), lf.load_ensemble(folder)
    keys, phi = stored.attrs["config"]["sample"], stored.fields()[:, 0].repeat(-(-(2**12) // stored.volume), 0)
    return {
        "sample": lf.sample(model, progress=False, **keys).attrs["sampling_seconds"] / stored.draws,
        "log_prob": seconds_of(lambda: model.flow.log_prob(phi).block_until_ready()) / len(phi),
        "analyze": seconds_of(lambda: lf.analyze(stored)),
    }


def measure(shape, architecture, family):
    volume, exact = math.prod(shape), truth.reference().get((shape, -4, 8))
    steps = 300 if exact or volume < 1000 else 5 * max(2**20 // volume, 8)  # the first hundred cost more
    draws = 100_000 if exact else max(2**25 // volume, 512) // (16 if architecture == "checkerboard" else 1)
    theory = {"shape": shape, "m2": -4, "lam": 8 if exact else 5}
    words = [f"flow.architecture={architecture}", f"flow.bijection={family}", f"train.steps={steps}"]
    words += ["train.zero_mode_steps=0", "sample.algorithm=flow", f"sample.draws={draws}", "sample.chains=32"]
    words += [] if exact else ["sample.thermalization=1"]
    with tempfile.TemporaryDirectory() as folder:
        job = run(theory, *words, cache=folder, out=Path(folder) / "run")
        api = timed(sys.executable, __file__, "--api", Path(folder) / "run", cache=folder).json
        batch = lf.info(Path(folder) / "run").facts["train"]["batch"]
    d, first, last = job.json["diagnostics"], job.until("training"), job.until(f"training {steps:,}/")
    compiling = first - job.until("compiling the tr"), job.until("sampling") - job.until("compiling the sa")
    per_field = (last - first) / (steps - 5) / batch, d["sampling_seconds"] / d["draws"], api["sample"], api["log_prob"]
    found = job.estimates
    pulls = [abs(truth.pull(found[name], value)) for name, value in (exact or {}).items() if name in found]
    return (
        "×".join(map(str, shape)),
        architecture,
        family,
        " + ".join(f"{seconds:.0f}" for seconds in compiling),
        *(f"{1e9 * seconds / volume:,.0f}" for seconds in per_field),
        f"{job.until('the flow has') - last:.0f}",
        f"{api['analyze']:.2f}",
        f"{job.gigabytes:.1f}",
        f"ESS {d['ess']:.1%}, {max(pulls):.1f}σ{'' if d['trusted'] else ', not trusted'}" if exact else "",
    )


def on_a_free_core(case):
    core = free.get()
    os.sched_setaffinity(0, {core})  # of this thread, and so of the commands that it starts
    try:
        return measure(*case)
    finally:
        free.put(core)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("parts", nargs="*", default=list(PARTS))
parser.add_argument("--api", help=argparse.SUPPRESS)
args = parser.parse_args()
if args.api:
    print(json.dumps(through_the_api(args.api)))
    sys.exit()
free = queue.Queue()
for core in os.sched_getaffinity(0):
    free.put(core)
stages = "Training", "Sampling", "Sampling, API", "`log_prob`"
heading("Lattice", "Architecture", "Family", "Compiling, s", *stages, "Audit, s", "Analysis, s", "GB", "Exact values")
with ThreadPoolExecutor(free.qsize()) as pool:
    for cells in pool.map(on_a_free_core, [case for part in args.parts for case in PARTS[part]]):
        row(*cells)
