"""Train the shipped multiscale models anew, in about three hours of one core. The same command resumes.

Each grows from an earlier one. Copy a folder's model.h5 to runs/pretrained/NAME.h5 to ship it.
"""

import argparse
from pathlib import Path

from common import CLI, row, timed

import lattice_flows as lf
from lattice_flows.config.defaults import usual_sizes

FULL = [f"flow.{key}={value}" for key, value in usual_sizes(lf.Phi4((256, 256), m2=-4.0, lam=4.28)).items()]
FURTHER = ["flow.neighbours=[[28,16],[48,36],40]", "flow.far=[[64,16],[128,80],120]"]
SMALL = ["flow.neighbours=[20]", "flow.far=[76,120]", "flow.width=[9,12]", "flow.separation=[[8,4],4]"]
RECIPES = {  # the preset, what it grows from, steps, batch, and further keys
    "phi4-32": ("phi4-32", None, 16_000, 32, []),
    "phi4-64": ("phi4-64", None, 12_000, 16, []),
    "hopping-64": ("hopping-64", "phi4-64", 8000, 16, []),
    "phi4-20": ("phi4-20", "phi4-32", 10_000, 32, []),
    "phi4-20-broken": ("phi4-20-broken", "phi4-20", 6000, 128, []),
    "full-32": ("phi4-32", None, 6000, 32, ["theory.lam=4.4", *FULL]),
    "full-64": ("phi4-64", "full-32", 6000, 32, ["theory.lam=4.33"]),
    "phi4-128": ("phi4-128", "full-64", 5000, 16, ["train.learning_rate=0.002"]),
    "phi4-256": ("phi4-256", "phi4-128", 2500, 16, ["train.learning_rate=0.002"]),
    "first-512": ("phi4-512", "phi4-256", 1000, 16, ["train.learning_rate=0.0015"]),
    "second-512": ("phi4-512", "first-512", 1400, 16, ["train.learning_rate=0.001"]),
    "third-512": ("phi4-512", "second-512", 3000, 16, ["train.learning_rate=0.002"]),
    "phi4-512": ("phi4-512", "third-512", 2000, 16, ["train.learning_rate=0.0015", *FURTHER]),
    "phi4-3d-8": ("phi4-3d-8", None, 12_000, 32, []),
    "hopping-3d-16": ("hopping-3d-16", None, 12_000, 32, []),
    "hopping-3d-32": ("hopping-3d-32", "hopping-3d-16", 6000, 16, []),
    "o2-3d-16": ("o2-3d-16", None, 6000, 16, SMALL),
    "phi4-4d-8": ("phi4-4d-8", None, 6000, 32, []),
    "ising-limit-32": ("ising-limit-32", None, 12_000, 64, []),
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("names", nargs="*", default=list(RECIPES))
parser.add_argument("--out", type=Path, required=True)
args = parser.parse_args()
for name in args.names:
    preset, parent, steps, batch, words = RECIPES[name]
    words += [f"train.start_from={args.out / parent if parent else 'none'}", f"train.steps={steps}"]
    timed(*CLI, "train", preset, *words, f"train.batch={batch}", "--cores", 1, "--out", args.out / name)
    facts = lf.info(args.out / name).facts
    row(f"`{name}`", f"{facts['ess']:.1%}", f"{facts['training_seconds']:.0f} s")
