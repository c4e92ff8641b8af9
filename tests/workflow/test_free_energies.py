"""Differences of log Z, interfaces, the constraint effective potential and coexistence, against exact values."""

import json

import numpy as np
import pytest
from scipy import stats

import lattice_flows as lf
import truth
from lattice_flows.analysis.potential import WindowSums, combined
from lattice_flows.sampling.results import WindowDraws
from lattice_flows.theory.gaussian import FreeField
from lattice_flows.theory.umbrella import Terrain, Umbrella
from support import assert_agrees, command

CASES = truth.wider()
TERRAIN = Terrain([-1.0, 1.0], 0.1, 0.1, FreeField((4,)))


def well(m):
    return 30 * (m**2 - 1) ** 2


def synthetic_windows(seed, missed=0.0):
    """Exact draws of a known U, and proposals from a wider Gaussian. One window's chains may miss part of it."""
    rng, grid, windows = np.random.default_rng(seed), np.linspace(-0.8, 1.6, 24_001), []
    for number, centre in enumerate(np.arange(0, 1.3, 0.1)):
        umbrella = Umbrella(centre, 0.06)
        p = np.exp(-well(grid) - umbrella.bias(grid))
        mean = np.average(grid, weights=p)
        p[grid > mean] *= 1 - missed * (number == 4)
        chains = np.interp(rng.random((64, draws := 200 + 400 * (number > 8))), np.cumsum(p) / p.sum(), grid + 5e-5)
        q = stats.norm(mean, 0.1)
        given, proposed = (-well(m) - umbrella.bias(m) - q.logpdf(m) for m in (chains, q.rvs((64, draws, 2), rng)))
        windows.append(WindowSums.of(umbrella, WindowDraws(chains, given, proposed), TERRAIN))
    return combined([windows[k] for k in rng.permutation(len(windows))], TERRAIN, even=True, about="")


def test_the_windows_give_a_known_potential_with_calibrated_errors():
    pulls, barriers = [], []
    for found in map(synthetic_windows, range(12)):
        fine = np.linspace(found.edges[:-1], found.edges[1:], 401)
        exact = -np.log(
            np.trapezoid(np.exp(-well(fine)), dx=1 / 400, axis=0) / np.exp(-well(np.arange(-2, 2, 1e-3))).sum() * 1e3
        )
        assert found.trusted and found.potential.error[0] < 0.05
        pulls += list((found.potential.mean - exact) / found.potential.error)
        barriers.append(truth.pull(found["barrier"], 30))
    assert 0.85 < np.sqrt(np.mean(np.square(pulls))) < 1.2 and abs(np.mean(barriers)) < 4 / 12**0.5


def test_a_window_whose_chains_miss_a_part_is_noticed():
    assert "where they overlap" in synthetic_windows(0, missed=0.3).problems[0]


@pytest.mark.slow
@pytest.mark.parametrize("h", [0.0, 0.2])
def test_the_potential_of_a_ring_is_exact_and_resumes(h, tmp_path):
    theory, words = lf.Phi4((8,), m2=-4.0, lam=1.2, h=h), ("sample.draws=20000", "train.steps=400")
    with pytest.raises(lf.Interrupted):
        lf.potential(theory, *words, out=tmp_path, time_limit=0, progress=False)
    found = lf.potential(theory, *words, out=tmp_path, progress=False)
    exact = truth.ring_probabilities(8, lambda x: -4 * x**2 + 1.2 * x**4 - h * x, found.edges) / np.diff(found.edges)
    known = exact > 1e-9  # the Fourier sum has lost its digits beyond
    pulls = (found.potential.mean + np.log(abs(exact))) / found.potential.error
    assert found.trusted and abs(pulls[known]).max() < 4 and known.mean() > 0.8
    assert np.median(found.potential.error) < 0.03 and (found.edges[0] < -1.3) == bool(h)
    assert lf.potential(theory, *words, out=tmp_path, time_limit=0, progress=False).to_csv() == found.to_csv()
    assert (tmp_path / "potential.csv").read_text() == found.to_csv() and found.plot().lines
    with pytest.raises(ValueError, match=r"another theory\.lam"):
        lf.potential(theory, "theory.lam=1.3", *words, out=tmp_path)


@pytest.mark.slow
def test_the_interface_on_3x6_is_exact_and_is_a_difference(tmp_path):
    words = "phi4-20", "theory.shape=[3,6]", "theory.lam=4", "--out", tmp_path, "--json"
    found = json.loads(command("interface", *words)[0])
    (anti, error), (periodic, other) = (CASES[f"{name}-3x6"][1]["log_z"] for name in ("antiperiodic", "periodic"))
    estimates = {name: lf.Estimate(**values) for name, values in found["estimates"].items()}
    exact = periodic - anti, np.hypot(error, other)
    assert found["trusted"]
    assert_agrees(estimates, {"free_energy": exact, "tension": (exact[0] / 3, exact[1] / 3)}, 0.002)
    same = json.loads(command("difference", *words, "--minus", "theory.boundary=[periodic,antiperiodic]")[0])
    assert same["estimates"]["log_ratio"]["mean"] == estimates["free_energy"].mean


@pytest.mark.slow
def test_the_phases_of_a_ring_coexist_where_its_transfer_matrix_says(tmp_path):
    """So stiff and short a ring has three separate peaks."""
    found = lf.coexistence(lf.Phi4((3,), m2=5.0, lam=-5.0, c6=0.7), out=tmp_path, progress=False)
    m2 = found["m2"]

    def delta(value):
        low, high = truth.ring_probabilities(3, lambda x: value * x**2 - 5 * x**4 + 0.7 * x**6, [0, 0.95, 3.9])
        return np.log(high / (2 * low))

    assert found.trusted and m2.error < 0.002
    assert delta(m2.mean - 4 * m2.error) > 0 > delta(m2.mean + 4 * m2.error)


@pytest.mark.parametrize(
    ("function", "words", "keys", "message"),
    [
        (lf.difference, (), {"minus": "theory.lam=4.807"}, "the same theory"),
        (lf.difference, (), {"minus": ["sample.draws=5"]}, r"keys of \[theory\]"),
        (lf.difference, ("sample.algorithm=hmc",), {"minus": "phi4-32"}, "only a flow"),
        (lf.interface, (), {"axis": 2}, "from 0 to 1"),
        (lf.potential, ("theory.components=2",), {}, "one component"),
        (lf.potential, ("sample.draws=100",), {}, "4096 sample.draws"),
        (lf.coexistence, (), {}, "theory.c6 is positive"),
    ],
)
def test_what_cannot_be_done_is_refused_before_anything_is_written(function, words, keys, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        function("phi4-20", *words, out=tmp_path / "out", **keys)
    assert not (tmp_path / "out").exists()
