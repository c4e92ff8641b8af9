"""Values that owe nothing to the package.

phi4.csv has one-sigma errors, in the (m2, lam) convention. Its `exact` rows come from a transfer matrix on Gauss
nodes, and its `monte_carlo` rows from Metropolis sweeps and Wolff clusters in C, with a 100-block jackknife.
barriers.json has means and errors from benchmarks/simd.c, with a jackknife over 64 blocks. So has
presets.json, but for its hopping theories: those are by Tan, Aarts, Habibi, Lucini and Wang (arXiv:2607.08505), as the
README of their data set gives them (CC BY 4.0).
"""

import csv
import json
import math
from pathlib import Path

import numpy as np


def reference():
    """Return {(shape, m2, lam): {observable: (value, error)}}."""
    table = {}
    with Path(__file__).with_name("phi4.csv").open() as stream:
        for row in csv.DictReader(stream):
            key = tuple(map(int, row["shape"].split("x"))), float(row["m2"]), float(row["lam"])
            table.setdefault(key, {})[row["observable"]] = float(row["value"]), float(row["error"])
    return table


def of_preset(name, theory):
    """Return {observable: (value, error)} of a preset, whose theory is given as its keys."""
    listed = json.loads(Path(__file__).with_name("presets.json").read_text()).get(name, {})
    known = reference().get((tuple(theory["shape"]), theory.get("m2"), theory["lam"]), {})
    return known | {observable: tuple(value) for observable, value in listed.items()}


def propagator(shape, m2):
    """⟨|φ(p)|²⟩ of the free theory at every momentum."""
    momenta = np.meshgrid(*(2 * np.pi * np.arange(n) / n for n in shape), indexing="ij")
    return 0.5 / (m2 + sum(2 - 2 * np.cos(p) for p in momenta))


def free(shape, m2):
    """The observables at lam = 0."""
    g = propagator(shape, m2)
    chi, phi2 = g.flat[0], g.mean()
    return {
        "log_z": np.log(2 * np.pi * g).sum() / 2,
        "abs_magnetization": math.sqrt(2 * chi / g.size / math.pi),
        "phi2": phi2,
        "phi4": 3 * phi2**2,
        "action_density": 0.5,
        "chi": chi,
        "chi_abs": chi * (1 - 2 / math.pi),
        "binder": 0.0,
        "xi": m2**-0.5,
    }


def ring(sites, potential):
    """The observables of S = Σ (φ(x+1) − φ(x))² + potential(φ(x)) in one dimension, by the transfer matrix."""
    x, step = np.linspace(-5, 5, 401, retstep=True)
    half = np.exp(-potential(x) / 2)
    values, vectors = np.linalg.eigh(step * half[:, None] * np.exp(-((x[:, None] - x) ** 2)) * half)
    t = values / values.max()
    z, phi = (t**sites).sum(), vectors.T * x @ vectors
    correlator = np.array([t**r @ phi**2 @ t ** (sites - r) for r in range(sites)]) / z
    return {
        "log_z": math.log(z) + sites * math.log(values.max()),
        "magnetization": np.diag(phi) @ t**sites / z,
        "phi2": x**2 @ vectors**2 @ t**sites / z,
        "chi": correlator.sum(),
        "structure_factor": np.fft.fft(correlator)[1].real,
    }


def pull(estimate, truth):
    """Return by how many sigma an estimate misses a value, or a (value, error) pair."""
    value, error = truth if isinstance(truth, tuple) else (truth, 0.0)
    return (estimate.mean - value) / math.hypot(estimate.error, error)
