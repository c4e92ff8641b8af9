import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lattice_flows import CustomAction, Phi4
from lattice_flows.sampling.recording import Instruments
from lattice_flows.theory.gaussian import fit_free_field
from lattice_flows.theory.measurements import mode_power
from lattice_flows.theory.observables import Observables
from truth import propagator

shapes = st.lists(st.integers(1, 5), min_size=1, max_size=4).map(tuple)


def by_hand(phi, link, site):
    total = 0.0
    for x in itertools.product(*map(range, phi.shape)):
        total += site(phi[x])
        for mu, side in enumerate(phi.shape):
            total += link(phi[x], phi[(*x[:mu], (x[mu] + 1) % side, *x[mu + 1 :])])
    return total


@given(shapes)
def test_each_convention_is_its_formula(shape):
    phi = np.random.default_rng(0).normal(size=shape)
    cases = [
        (dict(m2=-4, lam=5), lambda a, b: (b - a) ** 2, lambda a: -4 * a**2 + 5 * a**4),
        (dict(mu2=-0.7, g=0.5), lambda a, b: (b - a) ** 2 / 2, lambda a: -0.35 * a**2 + a**4 / 8),
        (dict(kappa=0.3, lam=0.1), lambda a, b: -0.6 * a * b, lambda a: 0.8 * a**2 + 0.1 * a**4),
    ]
    for couplings, link, site in cases:
        expected = by_hand(phi, link, site) - 0.25 * phi.sum()
        assert Phi4(shape, h=0.25, **couplings).action(phi[None])[0] == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize(
    ("shape", "couplings", "message"),
    [
        ((4, 4), dict(m2=1, lam=-1), "lam is -1, so the action has no lower bound"),
        ((4, 4), dict(m2=0, lam=0), "does not bound the field"),
        ((4, 4), dict(kappa=0.25, lam=0), "kappa less than 0.25"),
        ((4, 4), dict(kappa=0, lam=1), "kappa is 0; make it positive"),
        ((4, 4), dict(m2=1, g=1), "no convention"),
        ((4, 4), dict(m2=math.nan, lam=1), "m2 is nan"),
        ((4, 0), dict(m2=1, lam=1), "at least 1"),
        ((2,) * 5, dict(m2=1, lam=1), "1 to 4 sides"),
        ((4096, 4096), dict(m2=1, lam=1), "above the limit"),
    ],
)
def test_errors_name_the_cause(shape, couplings, message):
    with pytest.raises(ValueError, match=message):
        Phi4(shape, **couplings)


@pytest.mark.parametrize("shape", [(7,), (3, 6, 6), (2, 3, 2, 3)])
def test_measurements_match_their_definitions_on_shifted_fields(shape):
    theory, phi = Phi4(shape, m2=-1, lam=2, h=0.3), np.random.default_rng(0).normal(size=(3, *shape))
    axes, volume = tuple(range(1, phi.ndim)), theory.volume
    instruments = Instruments.of(theory, Observables(theory).measured, {})
    with jax.enable_x64(True):
        shifted = np.roll(phi, 2, axes)
        found, power = jax.jit(lambda f: (instruments.read(f).observables, mode_power(f, theory.space)))(shifted)
    waves = [np.exp(2j * np.pi * x / n) for x, n in zip(np.indices(shape), shape, strict=True) if n == max(shape)]
    expected = {
        "magnetization": phi.mean(axes),
        "phi2": (phi**2).mean(axes),
        "phi4": (phi**4).mean(axes),
        "action_density": theory.action(phi) / volume,
        "structure_factor": np.mean([abs((phi * wave).sum(axes)) ** 2 for wave in waves], 0) / volume,
        "schwinger_dyson": (theory.action(phi * (1 + 1e-6)) - theory.action(phi * (1 - 1e-6))) / 2e-6 / volume,
    }
    for name, value in expected.items():
        np.testing.assert_allclose(found[name], value, rtol=1e-8, err_msg=name)
    np.testing.assert_allclose(power, abs(np.fft.rfftn(phi, axes=axes)) ** 2 / volume, rtol=1e-8)


def test_the_fitted_free_field_of_a_free_theory_is_that_theory():
    np.testing.assert_allclose(fit_free_field(Phi4((4, 6), m2=0.5, lam=0)).spectrum, propagator((4, 6), 0.5), rtol=0.02)


def test_a_custom_action_finds_its_own_symmetry():
    assert CustomAction((3,), lambda phi: jnp.sum(phi**6), "even").symmetry.even
    assert not CustomAction((3,), lambda phi: jnp.sum(phi**6 + 1e-3 * phi), "tilted").symmetry.even


def test_a_theory_knows_whether_translations_leave_it_alone():
    assert Phi4((3, 4), m2=-4.0, lam=5.0, h=0.3).symmetry.homogeneous
    assert not CustomAction(
        (3, 4), lambda phi: (phi**2).sum() + (phi[:, 0] ** 4).sum(), "a defect"
    ).symmetry.homogeneous
