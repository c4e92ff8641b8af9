"""Theories whose wells plain HMC cannot leave, and sectors too rare to be visited."""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

import lattice_flows as lf
import truth
from lattice_flows.analysis.reference import remembers_start, sectors
from lattice_flows.kernels.choice import backend_for_sums
from lattice_flows.sampling import block
from lattice_flows.sampling.moves.reflections import cluster_roots
from lattice_flows.theory.landscape import explore
from support import Gaussian, assert_agrees, untrained

BARRIERS = json.loads((Path(__file__).parents[1] / "barriers.json").read_text())


def analyzed(source, **keys):
    return lf.analyze(lf.sample(source, progress=False, **keys))


def case(name):
    return lf.Phi4(**BARRIERS[name]["theory"]), {k: tuple(v) for k, v in BARRIERS[name]["values"].items()}


def ring_action(potential):
    return lambda phi: jnp.sum((jnp.roll(phi, 1) - phi) ** 2 + potential(phi))


@settings(max_examples=8)
@given(st.sampled_from([(300, 2), (3, 2, 40, 2)]), st.floats(0.2, 1), st.integers(0, 99))
def test_clusters_are_the_connected_components(shape, density, seed):
    offsets = tuple(map(tuple, np.eye(len(shape) - 1, dtype=int).tolist()))
    bonds = np.random.default_rng(seed).random((len(offsets), *shape)) < density
    index = np.arange(np.prod(shape)).reshape(shape)
    ends = np.concatenate([[index[b], np.roll(index, -1, mu)[b]] for mu, b in enumerate(bonds)], 1)
    _, labels = connected_components(coo_array((np.ones(ends.shape[1]), ends), (index.size,) * 2), directed=False)
    lowest = np.unique(labels, return_index=True)[1][labels]
    for backend in (None, backend_for_sums()):
        roots = jax.jit(cluster_roots, static_argnums=(1, 2, 3))(list(bonds), offsets, shape, backend)
        np.testing.assert_array_equal(roots.ravel(), lowest)


def test_the_links_and_the_potential_of_a_custom_action_are_found():
    rng = np.random.default_rng(0)
    stiffness, source = rng.uniform(-1, 1, (2, 5)), rng.normal(size=(2, 5))

    def action(phi):
        links = stiffness * (jnp.roll(phi, 1, 1) - phi) ** 2 + 0.3 * (jnp.roll(phi, 2, 1) - phi) ** 2
        links += (jnp.roll(phi, 1, 0) - phi) ** 2 - 0.2 * phi * jnp.roll(phi, (1, 1), (0, 1))
        return jnp.sum(links + 0.5 * phi**4 + jnp.cos(2 * phi) - source * phi)

    theory, phi = lf.CustomAction((2, 5), action, "disorder"), rng.normal(size=(20, 2, 5)).clip(-2, 2)
    barriers = explore(theory).barriers
    assert barriers.faithful
    assert np.ptp(barriers.local.action(phi) - theory.host_action()(phi)) < 0.01


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (k > 0)) for k, name in enumerate(BARRIERS)]
)
def test_hmc_crosses_the_barriers(name):
    theory, known = case(name)
    result = analyzed(theory, draws=80_000 if name.startswith("kinks") else 40_000)
    assert result.trusted
    assert_agrees(result, known, 0.25 if name.startswith("kinks") else 0.025)


def test_an_interface_that_sticks_between_two_sites_goes_everywhere():
    result = analyzed(lf.Phi4((16,), m2=-4.0, lam=0.02, boundary="antiperiodic"), draws=20_000)
    assert result.trusted
    assert_agrees(result, truth.antiperiodic_ring(16, lambda x: -4 * x**2 + 0.02 * x**4, reach=13), 0.02)


@pytest.mark.slow
def test_a_chain_that_a_disordered_start_throws_far_out_comes_back():
    ensemble = lf.sample(lf.Phi4((128,), m2=-40.0, lam=0.02), chains=256, draws=256 * 120, progress=False)
    assert ensemble.read("diagnostics/accepted").any(1).all()
    assert np.ptp(ensemble.observables["phi2"].mean(1)) < 1


def test_the_default_run_is_right_where_no_site_can_flip():
    result = analyzed(lf.train(lf.Phi4((4, 4), kappa=0.1, lam=30), steps=300, width=8, depth=2, progress=False))
    assert (result.trusted, result.diagnostics["algorithm"]) == (True, "mixed")
    assert_agrees(result, {"chi": (2.649, 0.001)}, 0.01)


class Mirrored(Gaussian):
    """Both ordered peaks, and nothing between them."""

    def sample(self, key, count):
        sign_key, key = jax.random.split(key)
        noise = jax.random.normal(key, (count, *self.shape), jnp.float32)
        sign = jax.random.rademacher(sign_key, (count, *[1] * len(self.shape)), jnp.float32)
        phi = sign * (self.mean[...] + jnp.exp(self.log_width[...]) * noise)
        return phi, self.log_prob(phi)

    def log_prob(self, phi):
        return jnp.logaddexp(super().log_prob(phi), super().log_prob(-phi)) - np.log(2)


@pytest.fixture(scope="module")
def kinked():
    """A ring with kinks in 3 of 100,000 fields, which yet carry a tenth of F, and a good flow for all the others."""
    theory = lf.Phi4((16,), m2=-168.0, lam=42.0)
    return untrained(theory, Mirrored((16,), 0.0386, 1.4126)), truth.ring(16, lambda x: -168 * x**2 + 42 * x**4)


def test_excursions_measure_the_share_of_kinks(kinked):
    model, exact = kinked
    slab = sectors(model.audit)["slab"]
    carried = (slab.share * slab.columns["structure_factor"]).sum()
    assert carried == pytest.approx(exact["structure_factor"] - 0.0386**2, rel=0.3)


def test_a_sector_that_no_draw_visits_sets_the_errors(kinked):
    model, exact = kinked
    ensemble = lf.sample(model, draws=20_000, progress=False)
    result = lf.analyze(ensemble)
    assert abs(ensemble.observables["magnetization"]).min() > 1.3
    assert result.trusted
    unkinked, scatter = 0.0386**2, 0.0386**2 / 20_000**0.5
    assert exact["structure_factor"] - unkinked > 10 * scatter
    assert abs(result["structure_factor"].mean - unkinked) < 4 * scatter
    assert "structure_factor" in result.diagnostics["widened"]
    assert_agrees(result, {name: exact[name] for name in ("structure_factor", "chi", "phi2")}, 0.03)
    assert lf.estimate(ensemble, "structure_factor").error == result["structure_factor"].error
    own = lf.measure(ensemble, lambda phi: abs(np.fft.fft(phi)[1]) ** 2 / 16)
    assert own.error == pytest.approx(result["structure_factor"].error, rel=0.4)
    curve = result.correlators.momentum
    assert abs(curve.mean[1] - exact["structure_factor"]) < 4 * curve.error[1]
    assert result.correlators.tunnelling
    assert "tunnelling gap" in str(result)


def test_a_flow_that_misses_common_kinks_is_helped_by_default_and_distrusted_alone():
    exact = truth.ring(16, lambda x: -168 * x**2 + 58 * x**4)
    model = untrained(lf.Phi4((16,), m2=-168.0, lam=58.0), Mirrored((16,), 0.0386, 1.2016))
    helped, alone = analyzed(model, draws=400_000), analyzed(model, algorithm="flow")
    assert (helped.trusted, helped.diagnostics["algorithm"]) == (True, "mixed")
    assert_agrees(helped, exact, 0.05)
    assert alone.diagnostics["ess"] > 0.9
    assert any(
        "misses rare fields that carry" in problem and "structure_factor" in problem for problem in alone.problems
    )


def test_a_stuck_run_fails_both_independent_checks():
    theory = lf.Phi4((16,), m2=-168.0, lam=160.0)
    problems = " ".join(analyzed(untrained(theory, Mirrored((16,), 0.0386, 0.7214)), algorithm="flow").problems)
    assert "reference chains find other values of abs_magnetization" in problems
    assert "exact update of the stored fields moves abs_magnetization" in problems


@pytest.mark.slow
def test_wells_between_which_no_move_leads_are_distrusted(monkeypatch):
    monkeypatch.setattr(block, "REFERENCE_MOVES", block.REFERENCE_MOVES[:1])
    theory = lf.CustomAction((6,), ring_action(lambda x: 4 * x**2 * (x**2 - 4) ** 2), "three deep wells")
    ensemble = lf.sample(theory, chains=1, draws=4000, progress=False)
    assert remembers_start(ensemble.audit)
    assert any("did not meet" in problem for problem in lf.analyze(ensemble).problems)


@pytest.mark.parametrize("tilt", [pytest.param(0.1, marks=pytest.mark.slow), 0.45])
def test_three_wells_get_their_right_weights(tilt):
    def potential(x):
        return 0.5 * x**2 * (x**2 - 4) ** 2 - tilt * x**2 + 0.01 * x

    result = analyzed(lf.CustomAction((12,), ring_action(potential), "three wells"), draws=160_000)
    exact = truth.ring(12, potential)
    assert result.trusted
    assert_agrees(result, {name: exact[name] for name in ("phi2", "chi", "structure_factor")}, 0.05)


def test_a_lesser_peak_that_is_never_visited_counts_in_xi():
    """The value is from benchmarks/simd.c at h = 0, with both signs of every field summed exactly."""
    ensemble = lf.sample(lf.Phi4((4, 4), m2=-8.0, lam=1.0, h=0.19), progress=False)
    result = lf.analyze(ensemble)
    assert result.trusted
    assert_agrees(result, {"xi": (0.3025, 0.0008)}, 0.04)  # without that peak it is 0.245
    assert "xi" not in result.diagnostics["widened"]
