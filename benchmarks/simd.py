"""Vectorized Metropolis, overrelaxation and clusters in C (simd.c): the best classical sampler that we know.

It shares nothing with the package, so it serves as truth as well as the peer to beat. Couplings are in the (m2, lam)
convention, and every side must be at least 2.
"""

import subprocess
import tempfile
from functools import cache
from pathlib import Path

import numpy as np

_MACROS = subprocess.run(["gcc", "-march=native", "-dM", "-E", "-"], input=b"", capture_output=True, check=True).stdout
LANES = 16 if b"__AVX512F__" in _MACROS else 8  # gcc compares a vector that is wider than a register lane by lane
FOLDER = tempfile.TemporaryDirectory()


@cache
def binary(links):
    path = Path(FOLDER.name) / f"simd{links}"
    flags = "-O3", "-march=native", "-mprefer-vector-width=512", "-Wno-psabi", "-DN=1", f"-DZ={links}"
    subprocess.run(
        ["gcc", *flags, f"-DLANES={LANES}", Path(__file__).with_name("simd.c"), "-o", path, "-lm"], check=True
    )
    return path


def graph(shape, m2, h):
    """The nodes of simd.c for a periodic lattice, even sites first, so that consecutive ones do not wait."""
    points, units = np.indices(shape).reshape(len(shape), -1).T, np.eye(len(shape), dtype=int)
    ends = points[:, None] + np.concatenate([units, -units])
    links, order = 2 * len(shape), np.argsort(points.sum(1) % 2, kind="stable")
    fields = [("next", "i4", links), ("back", "i4", links), ("J", "f4", links), ("own", "f4", 4)]
    nodes = np.zeros(len(points), fields)
    nodes["next"] = np.argsort(order)[np.ravel_multi_index(tuple(np.moveaxis(ends, 2, 0)), shape, mode="wrap")]
    nodes["back"], nodes["J"] = np.roll(np.arange(links), links // 2), 2
    angle = 2 * np.pi * points[:, np.argmax(shape)] / max(shape)
    nodes["own"] = np.stack(np.broadcast_arrays(m2 + links, h, np.cos(angle), np.sin(angle)), 1)
    return nodes[order]


def series(shape, m2, lam, steps, *, h=0.0, sweeps=3, clusters=1, seed=1):
    """(M, M², φ², S/V, F) as (observable, lane, step), and the CPU seconds they took."""
    nodes = graph(shape, m2, h)
    words = map(str, (len(nodes), lam, 0, steps, steps // 20 + 200, sweeps, clusters, seed))
    done = subprocess.run([binary(2 * len(shape)), *words], input=nodes.tobytes(), capture_output=True, check=True)
    return np.frombuffer(done.stdout).reshape(-1, 5, LANES).transpose(1, 2, 0), float(done.stderr)


def observables(shape, m2, lam, steps, *, h=0.0, seed=1):
    """Return {name: (mean, error)}, by a jackknife over 64 blocks. Both signs of every field are summed exactly.

    The run is as long as 16 chains of so many steps.
    """
    volume, blocks, steps = np.prod(shape), 64 // LANES, steps * 16 // LANES
    m, _, phi2, action, f = series(shape, m2, lam, steps - steps % blocks, h=h, sweeps=6, seed=seed)[0]
    signed = m * np.tanh(h * volume * m)
    columns = signed, abs(m), m**2, m**4, phi2, action + h * (m - signed), f
    means = np.array([column.reshape(LANES * blocks, -1).mean(1) for column in columns])

    def derived(signed, size, square, fourth, phi2, action, f):
        with np.errstate(invalid="ignore"):
            xi = np.sqrt(volume * (square - signed**2) / f - 1) / (2 * np.sin(np.pi / max(shape)))
        return {
            **{"magnetization": signed, "abs_magnetization": size, "phi2": phi2, "action_density": action},
            **{"chi": volume * square, "chi_abs": volume * (square - size**2), "binder": 1 - fourth / (3 * square**2)},
            **{"structure_factor": f, "xi": xi},
        }

    count = means.shape[1]
    left_out = derived(*(means.sum(1, keepdims=True) - means) / (count - 1))
    return {name: (value, left_out[name].std() * (count - 1) ** 0.5) for name, value in derived(*means.mean(1)).items()}
