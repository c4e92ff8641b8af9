"""What the benchmarks share."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tomli_w

from lattice_flows import Estimate, Phi4

HERE = Path(__file__).parent
sys.path.append(str(HERE.parent / "tests"))  # for `truth`
CLI = [sys.executable, "-m", "lattice_flows"]


class Timed(NamedTuple):
    out: str
    seconds: float
    gigabytes: float
    log: list[tuple[float, str]]  # each line of stderr, with its time

    @property
    def json(self):
        return json.loads(self.out)

    @property
    def estimates(self):
        """The observables that the run could estimate."""
        return {name: Estimate(e["mean"], e["error"]) for name, e in self.json["observables"].items() if e["error"]}

    def until(self, start):
        """The seconds until the first line of progress that starts so."""
        return next(seconds for seconds, line in self.log if line.startswith(start))


def timed(*words, cache=None):
    """Run a program to its end. `cache` is a folder for its compilation cache."""
    environment = os.environ | ({"XDG_CACHE_HOME": str(cache)} if cache else {})
    with tempfile.TemporaryFile("w+") as out:
        start = time.monotonic()
        process = subprocess.Popen(
            list(map(str, words)), stdout=out, stderr=subprocess.PIPE, text=True, env=environment
        )
        log = [(time.monotonic() - start, line) for line in process.stderr]
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit(f"{' '.join(map(str, words))} failed:\n{''.join(line for _, line in log)}")
        out.seek(0)
        return Timed(out.read(), time.monotonic() - start, usage.ru_maxrss / 2**20, log)


def run(config, *words, cache=None, out=None):
    """Time `lattice-flows run`, by default in a new folder. `config` is a preset's name, or the keys of [theory]."""
    with tempfile.TemporaryDirectory() as folder:
        if isinstance(config, dict):
            text = tomli_w.dumps({"theory": config})
            config = Path(folder) / "theory.toml"
            config.write_text(text)
        return timed(*CLI, "run", config, *words, "--json", "--out", out or Path(folder) / "run", cache=cache)


def shipped(name):
    """The words that sample with a preset's shipped model, by independent Metropolis alone."""
    return name, f"train.start_from={name}", "train.steps=0", "sample.algorithm=flow"


def peer(name, theory):
    """Time one of peers.py on a theory in any convention, and return its effective samples per second."""
    links, potential, _ = Phi4(**theory).terms
    name += str(theory.get("components", ""))
    stiffness = max(links.values())
    couplings = potential[2] / stiffness, potential[4] / stiffness**2
    return float(timed(sys.executable, HERE / "peers.py", name, *couplings, *theory["shape"]).out)


def heading(*cells):
    print()
    row(*cells)
    row(*["---"] * len(cells))


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def _short(key, values):
    return "/".join(values) if key == "boundary" else "given" if key == "kinetic" else "by site"


def describe(theory):
    couplings = (
        f"{key} {value:g}" if np.ndim(value) == 0 else f"{key} {_short(key, value)}"
        for key, value in theory.items()
        if key != "shape"
    )
    return ", ".join(["×".join(map(str, theory["shape"])), *couplings])
