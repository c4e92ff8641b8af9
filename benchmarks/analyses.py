"""The time and the memory of each command that analyzes, with its start, on 10⁵ and on 10⁷ draws.

The fields are exact ones of a free theory on a ring of 16 sites.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
from common import CLI, heading, row, timed

import truth

SIDE, CHAINS, MASSES, PART = 16, 8, (0.5, 0.6), 12_500
COVARIANCE = "import sys, lattice_flows as lf; a = lf.analyze(sys.argv[1]); lf.to_gvar([a, a.correlators.position])"


def write_fields(path, m2, draws):
    rng, shape = np.random.default_rng([draws, int(10 * m2)]), (CHAINS, draws // CHAINS, SIDE)
    np.lib.format.open_memmap(path, "w+", np.float32, shape).flush()
    for first in range(0, shape[1], PART):
        np.load(path, "r+")[:, first : first + PART] = truth.free_fields(rng, (SIDE,), m2, CHAINS, PART)


def jobs(folder, draws):
    files = [folder / f"{m2}.h5" for m2 in MASSES]
    for m2, file in zip(MASSES, files, strict=True):
        write_fields(folder / "fields.npy", m2, draws)
        importing = timed(*CLI, "import", folder / "fields.npy", f"theory.m2={m2}", "theory.lam=0", "--out", file)
    return {
        "`import`": importing,
        "`analyze`": timed(*CLI, "analyze", files[0]),
        "`mass`": timed(*CLI, "mass", files[0]),
        "`analyze` and `to_gvar`": timed(sys.executable, "-c", COVARIANCE, files[0]),
        "`report`": timed(*CLI, "report", files[0]),
        "`scaling`, of two such ensembles": timed(*CLI, "scaling", *files),
    }


found = []
for draws in (10**5, 10**7):
    with tempfile.TemporaryDirectory() as folder:
        found.append(jobs(Path(folder), draws))
heading("Command", "10⁵ draws, s", "GB", "10⁷ draws, s", "GB")
for name in found[0]:
    row(name, *(f"{number:.1f}" for one in found for number in (one[name].seconds, one[name].gigabytes)))
