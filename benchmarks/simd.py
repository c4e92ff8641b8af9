"""Vectorized Metropolis, overrelaxation and clusters in C (simd.c): the best classical sampler that we know.

It shares nothing with the package, so it serves as truth as well as the peer to beat. Couplings are in the (m2, lam)
convention, the further keys are those of [theory], and no link may lead from a site to itself.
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
def binary(links, components=1, macros=()):
    path = Path(tempfile.mkdtemp(dir=FOLDER.name)) / "simd"
    flags = "-O3", "-march=native", "-mprefer-vector-width=512", "-Wno-psabi", f"-DN={components}", f"-DZ={links}"
    flags += tuple(f"-D{macro}" for macro in macros)
    subprocess.run(
        ["gcc", *flags, f"-DLANES={LANES}", Path(__file__).with_name("simd.c"), "-o", path, "-lm"], check=True
    )
    return path


def graph(shape, m2, h=0.0, boundary="periodic", kinetic=None):
    """The nodes of simd.c, even sites first, so that consecutive ones do not wait."""
    points, sides = np.indices(shape).reshape(len(shape), -1).T, np.array(shape)
    kinetic = kinetic or [{"offset": unit, "weight": 1.0} for unit in np.eye(len(shape), dtype=int)]
    offsets, weight = np.array([link["offset"] for link in kinetic]), np.tile([link["weight"] for link in kinetic], 2)
    ends, kinds = points[:, None] + np.concatenate([offsets, -offsets]), np.array(boundary)
    crossings = abs(ends // sides)
    sign = (((kinds == "periodic") * 1.0 - (kinds == "antiperiodic")) ** crossings).prod(2)
    kept = ~((crossings > 0) & (kinds == "open")).any(2)  # a Dirichlet link stays, with φ = 0 at its far end
    links, order = len(weight), np.argsort(points.sum(1) % 2, kind="stable")
    fields = [("next", "i4", links), ("back", "i4", links), ("J", "f4", links), ("own", "f4", 4)]
    nodes = np.zeros(len(points), fields)
    nodes["next"] = np.argsort(order)[np.ravel_multi_index(tuple(np.moveaxis(ends, 2, 0)), shape, mode="wrap")]
    nodes["back"], nodes["J"] = np.roll(np.arange(links), links // 2), 2 * weight * sign
    angle = 2 * np.pi * points[:, np.argmax(shape)] / max(shape)
    own = np.ravel(m2) + (weight * kept).sum(1), np.ravel(h), np.cos(angle), np.sin(angle)
    nodes["own"] = np.stack(np.broadcast_arrays(*own), 1)
    return nodes[order]


def series(shape, m2, lam, steps, *, components=1, c6=0.0, sweeps=3, clusters=1, seed=1, **more):
    """(M's first component, M·M, φ², S/V, F) as (observable, lane, step), and the CPU seconds they took."""
    return of_graph(graph(shape, m2, **more), lam, c6, steps, sweeps, clusters, seed, components=components)


def of_graph(nodes, lam, c6, steps, sweeps, clusters, seed, *further, components=1, macros=()):
    words = map(str, (len(nodes), lam, c6, steps, steps // 20 + 200, sweeps, clusters, seed, *further))
    program = binary(nodes["J"].shape[1], components, macros)
    done = subprocess.run([program, *words], input=nodes.tobytes(), capture_output=True, check=True)
    return np.frombuffer(done.stdout).reshape(-1, 5, LANES).transpose(1, 2, 0), float(done.stderr)


def observables(shape, m2, lam, steps, *, h=0.0, seed=1, **more):
    """Return {name: (mean, error)}, by a jackknife over 64 blocks. In a uniform h, both signs are summed exactly.

    The run is as long as 16 chains of so many steps. F and xi are those of a periodic lattice's first longest axis.
    """
    volume, blocks, steps = np.prod(shape), 64 // LANES, steps * 16 // LANES
    m, square, phi2, action, f = series(shape, m2, lam, steps - steps % blocks, h=h, sweeps=6, seed=seed, **more)[0]
    signed, shift = (m, 0) if np.ndim(h) else (m * np.tanh(h * volume * m), h)
    columns = signed, square**0.5, square, square**2, phi2, action + shift * (m - signed), f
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
