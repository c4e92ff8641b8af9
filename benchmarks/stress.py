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

from support import THEORY, assert_same_file, command, launch, wait_for

STAGES = ("training", "sampling", "assembly")
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--kills", type=int, default=100)
parser.add_argument("--cores", type=int, default=2)
args = parser.parse_args()
rng, kills = random.Random(0), collections.Counter()
WORDS = ("run", *THEORY, "flow.width=8", "flow.depth=2", "train.steps=12000", "sample.draws=3e6")


def kill_once(folder, stage):
    """Kill a job some time after it reaches this stage, or as it writes a file there. Return whether it died."""
    old = set(folder.rglob(".*.tmp"))
    process = launch(*WORDS, "--out", folder, cores=args.cores)

    def writing(name):
        return process.poll() is not None or any(set(folder.rglob(f".{name}*.tmp")) - old)

    next((line for line in process.stderr if line.startswith((stage, "sampling"))), None)
    if stage == "assembly":
        wait_for(lambda: writing("ensemble"), process)
    deadline = time.monotonic() + rng.uniform(0, 4 if stage == "training" else 1.5)
    aimed = stage != "assembly" and rng.random() < 0.5
    wait_for(lambda: writing("") if aimed else time.monotonic() > deadline or process.poll() is not None, process)
    process.kill()
    process.communicate()
    assert process.returncode in (0, -9)
    reached = (folder / "model.h5").exists() + any(folder.glob("*ensemble.h5*"))
    kills[STAGES[reached]] += process.returncode == -9
    return process.returncode == -9


with tempfile.TemporaryDirectory() as name:
    whole, killed = Path(name) / "whole", Path(name) / "killed"
    command(*WORDS, "--out", whole, cores=args.cores)
    while kills.total() < args.kills:
        count = min(args.kills - kills.total(), 25)
        for number in range(count):
            if not kill_once(killed, STAGES[3 * number // count]):
                break
        command(*WORDS, "--out", killed, cores=args.cores)
        for file in ("model.h5", "ensemble.h5"):
            assert_same_file(whole / file, killed / file)
        assert not list(killed.rglob(".*.tmp"))
        shutil.rmtree(killed)
        print("Equal to the uninterrupted run. Kills so far:", *(f"{kills[s]} in {s}" for s in STAGES), flush=True)
