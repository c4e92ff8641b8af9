"""Values that owe nothing to the package.

phi4.csv has one-sigma errors, in the (m2, lam) convention. Its `exact` rows come from a transfer matrix on Gauss
nodes, and its `monte_carlo` rows from Metropolis sweeps and Wolff clusters in C, with a 100-block jackknife.
barriers.json has means and errors from benchmarks/simd.c, with a jackknife over 64 blocks. So has
presets.json, but for its hopping theories: those are by Tan, Aarts, Habibi, Lucini and Wang (arXiv:2607.08505), as the
README of their data set gives them (CC BY 4.0). wider.json is from simd.c too, but for log_z, and for phi2 and
chi of its free and 3×6 theories: those are from a Gaussian integral or a transfer matrix.
"""

import csv
import json
import math
from pathlib import Path

import numpy as np
import scipy
from scipy import signal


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


def wider():
    """Return {name: (keys of the theory, {observable: (value, error)})}."""
    cases = json.loads(Path(__file__).with_name("wider.json").read_text())
    return {name: (case["theory"], {k: tuple(v) for k, v in case["values"].items()}) for name, case in cases.items()}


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


def antiperiodic_ring(sites, potential, reach):
    """The same with a sign on one link. Eigenvalues would lose a rare interface to rounding, so this multiplies."""
    x = np.linspace(-reach, reach, 301)
    half = np.exp((potential(x).min() - potential(x)) / 2)
    link = half[:, None] * np.exp(-((x[:, None] - x) ** 2)) * half
    powers = [np.linalg.matrix_power(link, r) for r in range(sites + 1)]
    traces = [np.trace((x[:, None] * powers[r] * x @ powers[sites - r])[::-1]) for r in range(sites)]
    correlator = scipy.linalg.toeplitz(traces) / np.trace(powers[sites][::-1])
    return {"phi2": correlator[0, 0], "chi": correlator.sum() / sites}


def pull(estimate, truth):
    """Return by how many sigma an estimate misses a value, or a (value, error) pair."""
    value, error = truth if isinstance(truth, tuple) else (truth, 0.0)
    return (estimate.mean - value) / math.hypot(estimate.error, error)


def quadratic_form(shape, m2, boundary, kinetic=None):
    """The matrix A of S = φ A φ for one component, built link by link."""
    index = np.arange(math.prod(shape)).reshape(shape)
    matrix = np.diag(np.broadcast_to(m2, shape).ravel().astype(float))
    links = [(link["offset"], link["weight"]) for link in kinetic or ()] or [
        (u, 1) for u in np.eye(len(shape), dtype=int)
    ]

    def field_at(point):
        """As a linear function of the sites, or None beyond an open end."""
        row = np.zeros(index.size)
        row[index[*np.mod(point, shape)]] = 1
        for x, side, kind in zip(point, shape, boundary, strict=True):
            if not 0 <= x < side:
                if kind == "open":
                    return None
                row *= {"periodic": 1, "antiperiodic": (-1) ** int(abs(x // side)), "dirichlet": 0}[kind]
        return row

    for offset, weight in links:
        starts = {tuple(x) for x in np.ndindex(*shape)}
        for x in np.ndindex(*shape):  # and the links that come in from beyond a Dirichlet end
            start = np.subtract(x, offset)
            if field_at(start) is not None and not field_at(start).any():
                starts.add(tuple(start))
        for x in starts:
            here, there = field_at(np.array(x)), field_at(np.add(x, offset))
            if here is not None and there is not None:
                matrix += weight * np.outer(there - here, there - here)
    return matrix


def ring_probabilities(sites, potential, edges):
    """The probability of M between consecutive edges on a ring, from Z in an imaginary field."""
    x, step = np.linspace(-4, 4, 161, retstep=True)
    link, k = step * np.exp(-((x[:, None] - x) ** 2)), np.arange(1, 120) * 2 * np.pi / (8 * sites)

    def z(field):
        return np.trace(np.linalg.matrix_power(link * np.exp(1j * field * x - potential(x)), sites))

    transform, totals = np.array([z(one) for one in k]) / z(0), sites * np.asarray(edges)
    below = totals + 2 * (1j * transform / k * np.exp(-1j * np.outer(totals, k))).real.sum(1)
    return np.diff(below) / (8 * sites)


def free_fields(rng, shape, m2, chains, draws, memory=0.0):
    """Exact fields of the free theory, as (chain, draw, *shape). Each keeps the share `memory` of the one before."""
    noise = rng.normal(size=(chains, draws, *shape))
    noise[:, 1:] *= math.sqrt(1 - memory**2)
    noise, axes = signal.lfilter([1], [1, -memory], noise, axis=1), tuple(range(2, noise.ndim))
    return np.fft.ifftn(np.fft.fftn(noise, axes=axes) * propagator(shape, m2) ** 0.5, axes=axes).real


def ring_gaps(potential):
    """The energies above the ground state, in rising order, of the theory of `ring`."""
    x = np.linspace(-8, 8, 801)
    half = np.exp(-(potential(x) - potential(x).min()) / 2)
    values = np.linalg.eigvalsh(half[:, None] * np.exp(-((x[:, None] - x) ** 2)) * half)[::-1]
    return np.log(values[0] / values[1:6])
