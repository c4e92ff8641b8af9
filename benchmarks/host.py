"""The draws a second that one process writes, joins and analyzes, with a device that takes no time.

A run's blocks of draws are made beforehand, and then replayed. The lattice is small so that this is quick; each draw
takes as many bytes as on any other. Waiting for the disk is the time inside the system's `write` and `fsync`.
"""

import argparse
import os
import time
from unittest import mock

from common import heading, row

import lattice_flows as lf
from lattice_flows.sampling.sampler import Sampler
from lattice_flows.storage import atomic

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--draws", type=int, default=10**7)
args = parser.parse_args()
lf.use_all_cores()
real_blocks, clock = Sampler.blocks, {"disk": 0.0}


def replayed(*arguments, **keys):
    blocks = list(real_blocks(*arguments, **keys))
    clock.update(start=time.perf_counter(), disk=0.0)
    yield from blocks


def as_waiting(function):
    def timed(*arguments):
        start = time.perf_counter()
        result = function(*arguments)
        clock["disk"] += time.perf_counter() - start
        return result

    return timed


model = lf.train(lf.Phi4((4, 8), m2=-4.0, lam=8.0), steps=400, width=8, depth=2, progress=False)
with (
    mock.patch.object(Sampler, "blocks", replayed),
    mock.patch.object(atomic._Patient, "write", as_waiting(atomic._Patient.write)),
    mock.patch.object(os, "fsync", as_waiting(os.fsync)),
):
    ensemble = lf.sample(model, draws=args.draws, algorithm="flow", progress=False)
seconds, start = time.perf_counter() - clock["start"] - clock["disk"], time.perf_counter()
lf.analyze(ensemble)
analysis = time.perf_counter() - start

heading("Draws", "Writing and joining", "Analysis", "Draws a second", "Waiting for the disk")
times = f"{seconds - analysis:.1f} s", f"{analysis:.1f} s"
row(f"{ensemble.draws:,}", *times, f"{round(ensemble.draws / seconds, -4):,.0f}", f"{clock['disk']:.1f} s")
