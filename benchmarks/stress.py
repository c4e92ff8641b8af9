"""Kill runs with SIGKILL at random moments of training, sampling and final assembly, and resume them.

Each finished run must equal an uninterrupted one, bit for bit.
"""

import argparse
import collections
import random
import shutil
import tempfile
import time
from pathlib import Path

import common  # noqa: F401

from support import THEORY, assert_same_file, command, finish, launch, wait_for

STAGES = ("training", "sampling", "assembly")
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--kills", type=int, default=100)
parser.add_argument("--cores", type=int, default=2)
args = parser.parse_args()
rng, kills, runs = random.Random(0), collections.Counter(), 0
WORDS = ("run", *THEORY, "flow.width=8", "flow.depth=2", "train.steps=12000", "sample.draws=4e6", "sample.thin=16")


def stage_of(folder):
    if not (folder / "model.h5").exists():
        return "training"
    return "assembly" if any(folder.glob("*ensemble.h5*")) else "sampling"


def kill_once(folder):
    """Kill a job at a random time after its work has begun, or just as it writes a file. Return whether it died."""
    old = set(folder.rglob(".*.tmp"))
    process = launch(*WORDS, "--out", folder, cores=args.cores)
    next((line for line in process.stderr if line.startswith(("training", "sampling"))), None)
    writing = rng.random() < 0.5
    deadline = time.monotonic() + rng.uniform(0, 7)

    def due():
        new = {path.name for path in set(folder.rglob(".*.tmp")) - old}
        return process.poll() is not None or time.monotonic() > deadline or any(writing or "ensemble" in n for n in new)

    wait_for(due, process)
    stage = stage_of(folder)
    time.sleep(rng.uniform(0, 2.5) if stage == "assembly" else 0)
    process.kill()
    process.communicate()
    kills[stage] += process.returncode == -9
    assert process.returncode in (0, -9)
    return process.returncode == -9


with tempfile.TemporaryDirectory() as name:
    whole, killed = Path(name) / "whole", Path(name) / "killed"
    command(*WORDS, "--out", whole, cores=args.cores)
    while kills.total() < args.kills:
        while kills.total() < args.kills and kill_once(killed):
            pass
        finish(launch(*WORDS, "--out", killed, cores=args.cores))
        for file in ("model.h5", "ensemble.h5"):
            assert_same_file(whole / file, killed / file)
        assert not list(killed.rglob(".*.tmp"))
        shutil.rmtree(killed)
        runs += 1
        print(f"{runs} runs equal the uninterrupted one; kills:", *(f"{kills[s]} in {s}" for s in STAGES), flush=True)
