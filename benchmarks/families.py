"""The article's lattice comparison: each family on the checkerboard flow at 20x20, in one equal training time."""

import argparse
import time

from common import heading, row

import lattice_flows as lf

PUBLISHED = {"rational": "39.66%", "cubic": "38.85%", "sinh": "38.51%", "spline": "34.34%", "affine": "31.85%"}
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("families", nargs="*", default=list(PUBLISHED))
parser.add_argument("--seconds", type=float, default=180, help="of training for each family, without compilation")
args = parser.parse_args()
lf.use_all_cores()

THEORY = lf.Phi4((20, 20), m2=-4.0, lam=4.807)


def trained(family, steps):
    """Return the model and the seconds that it took."""
    keys = {"architecture": "checkerboard", "layers": 12, "depth": 1 if family == "spline" else 8, "zero_mode_steps": 0}
    start = time.monotonic()
    return lf.train(THEORY, bijection=family, steps=steps, progress=False, **keys), time.monotonic() - start


heading("Family", "Steps", "Seconds", "ESS", "Acceptance", "Published ESS")
for family in args.families:
    _, short, longer = (trained(family, steps)[1] for steps in (5, 5, 30))  # the first one compiles
    steps = 5 * round(args.seconds / (longer - short) * 5)
    model, seconds = trained(family, steps)
    d = lf.analyze(lf.sample(model, algorithm="flow", draws=20_000, progress=False)).diagnostics
    row(family, f"{steps:,}", f"{seconds - short:.0f}", f"{d['ess']:.1%}", f"{d['acceptance']:.1%}", PUBLISHED[family])
