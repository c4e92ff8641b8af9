"""The article's lattice comparison: each family on the checkerboard flow at 20x20, in one equal training time."""

import argparse
import time
import timeit
from functools import partial
from typing import NamedTuple

from common import heading, row

import lattice_flows as lf
from lattice_flows.training import reverse_kl
from lattice_flows.training.loop import Trainer
from lattice_flows.training.step import STEPS_IN_A_CALL

THEORY = lf.Phi4((20, 20), m2=-4.0, lam=4.807)
PUBLISHED = {"rational": 0.3966, "cubic": 0.3885, "sinh": 0.3851, "spline": 0.3434, "affine": 0.3185}


class Result(NamedTuple):
    history: dict
    seconds: float
    diagnostics: dict


def compete(family, seconds, *, theory=THEORY, layers=12, depth=8, draws=100_000):
    """Train for about so many seconds, without compilation, and sample with the flow alone."""
    sizes = {"layers": layers, "depth": 1 if family == "spline" else depth}
    start = lf.train(theory, architecture="checkerboard", bijection=family, steps=0, progress=False, **sizes)
    keys = {"batch": start.settings.train.batch, "learning_rate": start.settings.train.learning_rate}
    trainer_for = partial(Trainer, start.flow, reverse_kl(theory.action_pytree()), **keys)
    block_seconds = min(timeit.repeat(trainer_for(steps=1000).advance, number=2, repeat=5)) / 2
    trainer, began = trainer_for(steps=STEPS_IN_A_CALL * round(seconds / block_seconds)), time.monotonic()
    while not trainer.done:
        trainer.advance()
    taken = time.monotonic() - began
    model = lf.train(theory, flow=trainer.model, steps=0, progress=False)
    analysis = lf.analyze(lf.sample(model, algorithm="flow", draws=draws, fields=False, progress=False))
    return Result(trainer.history, taken, analysis.diagnostics)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", default=list(PUBLISHED))
    parser.add_argument("--seconds", type=float, default=480, help="of training for each family")
    args = parser.parse_args()
    lf.use_all_cores()
    heading("Family", "Steps", "Seconds", "ESS", "Acceptance", "Trusted", "Published ESS")
    for family in args.families:
        history, seconds, d = compete(family, args.seconds)
        shares = f"{d['ess']:.1%}", f"{d['acceptance']:.1%}"
        row(family, f"{len(history['loss']):,}", f"{seconds:.0f}", *shares, d["trusted"], f"{PUBLISHED[family]:.2%}")
