"""Free energies in the classical ways, on simd.c: thermodynamic integration and umbrella windows.

Each function returns a value, its error, and its *cost*: the core-seconds that would bring that error to 1, with the
time shared out among the nodes in the best way. Warming up, tuning and the quadrature's own error are not charged.
"""

from typing import NamedTuple

import numpy as np
import simd
from scipy import optimize, special

NODES = 16
SCHEDULES = [(3, 0), (6, 1), (12, 0)]  # sweeps and clusters between measurements


class Classical(NamedTuple):
    mean: float
    error: float
    cost: float


def node(measure, steps, schedules=SCHEDULES):
    """Return the mean of a series, by the best schedule. Its error is from the scatter of the independent lanes."""

    def with_schedule(schedule, steps):
        series, seconds = measure(steps, *schedule)
        blocks = series.reshape(4 * simd.LANES, -1).mean(1)
        error = max(one.std(ddof=1) / len(one) ** 0.5 for one in (blocks, series.mean(1)))
        return Classical(series.mean(), error, seconds * (blocks.var(ddof=1) / len(blocks)))

    best = min(schedules, key=lambda schedule: with_schedule(schedule, steps // 16 * 4).cost)
    return with_schedule(best, steps)


def weighted_sum(weights, nodes):
    means, errors, costs = np.array(nodes).T
    return Classical(weights @ means, np.linalg.norm(weights * errors), (abs(weights) @ np.sqrt(costs)) ** 2)


def gauss(low, high, count=NODES):
    x, weights = special.roots_legendre(count)
    return low + (high - low) * (x + 1) / 2, weights * (high - low) / 2


def interface(shape, m2, lam, steps):
    """−log(Za/Zp), by turning the links across one seam of the first axis from +1 to −1.

    Near −1 the interface leaves the seam, which happens in a narrow range. So the variable is u, with J = 2u³ − 1.
    """
    nodes, volume = simd.graph(shape, m2), np.prod(shape)
    on_seam = simd.graph(shape, m2, boundary=["antiperiodic", *["periodic"] * (len(shape) - 1)])["J"] < 0
    nodes["own"][:, 2] = on_seam[:, 0]

    def at(seed, link):
        def measure(steps, sweeps, clusters):
            nodes["J"] = np.where(on_seam, 2 * link, 2)
            rows, seconds = simd.of_graph(nodes, lam, 0, steps, sweeps, clusters, seed, macros=("SEAM",))
            return 2 * volume * rows[4], seconds

        if -0.96 < link < -0.7:  # the interface then leaves the seam so seldom that a short run is biased by its start
            return node(measure, 20 * steps, [(12, 1)])
        return node(measure, steps, [(3, 1), (6, 1), (12, 1)])

    # Without the links, the two sides of the seam are free to agree or not, so the slope changes quickly there too.
    u, weights = map(np.concatenate, zip(gauss(0, 0.5 ** (1 / 3)), gauss(0.5 ** (1 / 3), 1, NODES // 2), strict=True))
    return weighted_sum(6 * u**2 * weights, [at(seed, 2 * x**3 - 1) for seed, x in enumerate(u)])


def phase_log_z(shape, m2, lam, c6, position, stiffness, steps):
    """log Z of one phase, by adding θ Σ(φ − position)² and following that up to where every site is Gaussian.

    With θ = stiffness (1/u − 1), log Z(θ) + ½ V log(θ + stiffness) has a smooth slope in u.
    """
    volume = np.prod(shape)

    def at(seed, theta):
        def measure(steps, sweeps, clusters):
            nodes = simd.graph(shape, m2 + theta, h=2 * theta * position)
            (m, _, phi2, *_), seconds = simd.of_graph(
                nodes, lam, c6, steps, sweeps, 0, seed, macros=(f"START={position}f",)
            )
            return volume * ((theta + stiffness) * (phi2 - 2 * position * m + position**2) - 0.5), seconds

        return node(measure, steps, [(1, 0), (3, 0)])

    u, weights = gauss(0, 1)
    found = weighted_sum(weights / u, [at(seed, stiffness * (1 / x - 1)) for seed, x in enumerate(u)])
    pinned = volume * (np.log(np.pi / stiffness) / 2 - m2 * position**2 - lam * position**4 - c6 * position**6)
    return found._replace(mean=found.mean + pinned)


def coexistence(shape, m2, lam, c6, steps):
    """The m2 of equal free energies, from both phases at a nearby one."""
    rough = [
        simd.of_graph(simd.graph(shape, m2), lam, c6, 400, 3, 0, 1, macros=(f"START={start:f}f",))[0].mean((1, 2))
        for start in (np.sqrt(-lam / (2 * c6)), 0)
    ]
    positions = round(rough[0][0], 3), 0.0
    phases = [
        phase_log_z(shape, m2, lam, c6, position, 0.5 / (means[2] - position**2), steps)
        for position, means in zip(positions, rough, strict=True)
    ]
    slope = np.prod(shape) * (rough[0][2] - rough[1][2])
    found = weighted_sum(np.array([1, -1]) / slope, phases)
    return found._replace(mean=m2 + found.mean)


def barrier(shape, m2, lam, peak, steps, windows=48):
    """U(0) − U(peak), from umbrella windows that begin as slabs of the right size.

    The value is by the multiple histogram method. The error and the cost are those of integrating the windows' mean
    forces, which uses the same information.
    """
    stiffness, centres = (1.3 * windows / peak) ** 2, np.linspace(0, peak, windows + 1)
    edges, histograms = np.linspace(-0.1 * peak, 1.2 * peak, 1301), {}

    def at(seed, centre):
        def measure(steps, sweeps, clusters):
            nodes, macros = simd.graph(shape, m2), ("UMBRELLA", "START=n.sin")
            nodes["own"][:, 3] = np.where(nodes["own"][:, 2] > np.cos(np.pi * (1 + centre / peak) / 2), peak, -peak)
            rows, seconds = simd.of_graph(nodes, lam, 0, steps, sweeps, 0, seed, stiffness, centre, macros=macros)
            histograms[centre] = np.histogram(rows[0], edges)[0] / rows[0].size
            return stiffness * (rows[0] - centre), seconds

        return node(measure, steps, [(3, 0), (12, 0)])

    weights = np.r_[0.5, np.ones(windows - 1), 0.5] * peak / windows
    found = weighted_sum(weights, [at(seed, centre) for seed, centre in enumerate(centres)])
    m, counts = (edges[1:] + edges[:-1]) / 2, sum(histograms.values())
    log_bias = -stiffness / 2 * (m - centres[:, None]) ** 2

    def log_p(log_z):
        return np.log(counts + 1e-300) - special.logsumexp(log_bias - log_z[:, None], axis=0)

    def likelihood(log_z):
        slope = 1 - np.exp(special.logsumexp(log_bias + log_p(log_z), axis=1) - log_z)
        return log_z.sum() + counts @ special.logsumexp(log_bias - log_z[:, None], axis=0), slope

    u = -log_p(optimize.minimize(likelihood, np.zeros(len(centres)), jac=True, method="BFGS", tol=1e-9).x)
    near_peak = abs(m - m[u.argmin()]) < 0.01 * peak
    lowest = np.polyval(np.polyfit(m[near_peak], u[near_peak], 2), m[near_peak]).min()
    return found._replace(mean=u[abs(m) < 0.02 * peak].mean() - lowest)
