"""Free energies on 32²: the whole command, training included, against the classical way to the same error.

The classical time is extrapolated from a shorter run, as `integration.py` says, and shared among all cores.
"""

import argparse
import math
import os
import sys
import tempfile
from pathlib import Path

import integration
from common import CLI, heading, row, timed

from lattice_flows import Estimate

BROKEN, SEXTIC = {"m2": -4, "lam": 2.8}, {"m2": 3, "lam": -4, "c6": 1}
CASES = {  # the command, its theory and its result
    "interface": (BROKEN, "free_energy"),
    "potential": (BROKEN, "barrier"),
    "coexistence": (SEXTIC, "m2"),
}
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("names", nargs="*", default=list(CASES))
args, found, failures, cores = parser.parse_args(), {}, [], len(os.sched_getaffinity(0))


def peak_of(result):
    lowest = min(range(len(result["edges"]) - 1), key=result["potential"]["mean"].__getitem__)
    return sum(result["edges"][lowest : lowest + 2]) / 2


def classical(name, result):
    if name == "interface":
        return integration.interface((32, 32), *BROKEN.values(), steps=4000)
    if name == "potential":
        return integration.barrier((32, 32), *BROKEN.values(), peak_of(result), steps=8000)
    return integration.coexistence((32, 32), round(result["estimates"]["m2"]["mean"], 3), -4, 1, steps=8000)


heading("Command", "Result", "Seconds", "Classical result", "Its seconds to our error", "Ratio")
for name in args.names:
    theory, key = CASES[name]
    with tempfile.TemporaryDirectory() as folder:
        (config := Path(folder) / "theory.toml").write_text("[theory]\nshape = [32, 32]\n")
        words = [f"theory.{k}={value}" for k, value in theory.items()]
        job = timed(*CLI, name, config, *words, "--json", "--out", Path(folder) / "run")
    found[name], ours = job.json, Estimate(**job.json["estimates"][key])
    theirs = classical(name, job.json)
    seconds = theirs.cost / ours.error**2 / cores
    figures = f"{job.seconds:.0f}", Estimate(theirs.mean, theirs.error), f"{seconds:,.0f}"
    row(f"`{name}`", f"`{key}` = {ours}", *figures, f"{seconds / job.seconds:.3g}")
    failures += job.json["problems"]
    if abs(ours.mean - theirs.mean) > 4 * math.hypot(ours.error, theirs.error):
        failures.append(f"{name} differs")

if {"interface", "potential"} <= found.keys():
    # In the valley lie two independent interfaces, in either of two directions, and M is uniform between the peaks.
    free_energy, potential = found["interface"]["estimates"]["free_energy"], found["potential"]["potential"]
    valley = Estimate(potential["mean"][0], potential["error"][0])
    expected = Estimate(2 * free_energy["mean"] + math.log(2 * peak_of(found["potential"])), 2 * free_energy["error"])
    print(f"\nU(0) is {valley}, and from the interface's free energy {expected}")
    failures += ["the valley differs"] * (abs(valley.mean - expected.mean) > 4 * math.hypot(valley.error, 0.005))
sys.exit("\n".join(failures) or 0)
