"""Write the runs that stand for a file format: `python write.py FOLDER [NAME ...]`, with the release that has it.

Those of format 1 were written by version 0.1.0. A released format's runs are never written again.
"""

import itertools
import shutil
import sys
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import lattice_flows as lf
from lattice_flows.workflow.job import Clock

SMALL = ("phi4-20", "theory.shape=[4,4]", "theory.lam=8", "sample.draws=512", "sample.chains=32")
MULTISCALE = (*SMALL, "train.steps=400", "flow.width=8", "flow.depth=2")
CHECKERBOARD = (*SMALL, "flow.architecture=checkerboard", "flow.layers=4", "flow.width=4", "flow.depth=1")
CHECKERBOARD += ("train.steps=400", "train.zero_mode_steps=20", "train.learning_rate=0.01")
# Odd sides, a field, and all kinds of tier.
UNEVEN = (*SMALL, "theory.shape=[11,13]", "theory.h=0.01", "flow.width=[2,3]", "flow.neighbours=[5,7]", "flow.depth=1")
UNEVEN += ("flow.separation=[4,2]", "train.steps=20", "sample.algorithm=flow", "sample.chains=8", "sample.draws=64")
# Places with weights of their own, two phases, vectors, and no final step.
WIDER = (*UNEVEN, "theory.shape=[7,6]", "theory.boundary=[open,antiperiodic]", "theory.components=2", "theory.c6=1")
WIDER += ("train.steps=300", "sample.thin=1")
WIDER += ("theory.m2=1", "theory.lam=-2", "theory.kinetic=[{offset=[1,0],weight=1},{offset=[1,1],weight=0.5}]")


def stopped(when, work, *words, out):
    """Stop the work at the first of its polls for which `when(number of the poll)` holds."""
    polls = itertools.count(1)
    with patch.object(Clock, "poll", lambda *_, **__: (when(next(polls)),) * 2), suppress(lf.Interrupted):
        work(*words, out=out)


def in_sampling(*words, polls, out):
    sampling = itertools.count(1)
    stopped(lambda _: (out / "model.h5").exists() and next(sampling) == polls, lf.run, *words, out=out)


def scan_with_one_point_done(out):
    later = itertools.count(1)
    words = (*MULTISCALE, "theory.lam=[7,8]")
    stopped(lambda _: (out / "scan.csv").exists() and next(later) == 5, lf.scan, *words, out=out)


RUNS = {
    "finished": lambda out: lf.run(*MULTISCALE, out=out),
    "training": lambda out: stopped(lambda poll: poll == 20, lf.run, *MULTISCALE, out=out),
    "sampling": lambda out: in_sampling(*MULTISCALE, "sample.algorithm=flow", polls=2, out=out),
    "checkerboard-finished": lambda out: lf.run(*CHECKERBOARD, "sample.algorithm=mixed", out=out),
    "checkerboard-training": lambda out: stopped(lambda poll: poll == 20, lf.run, *CHECKERBOARD, out=out),
    "checkerboard-sampling": lambda out: in_sampling(*CHECKERBOARD, "sample.algorithm=mixed", polls=26, out=out),
    "uneven": lambda out: lf.run(*UNEVEN, out=out),
    "wider": lambda out: lf.run(*WIDER, out=out),
    "scan": scan_with_one_point_done,
}

if __name__ == "__main__":
    lf.use_all_cores(2)
    folder = Path(sys.argv[1]).absolute()
    for name in sys.argv[2:] or RUNS:
        shutil.rmtree(folder / name, ignore_errors=True)
        RUNS[name](folder / name)
    for lock in folder.rglob(".lock"):
        lock.unlink()
