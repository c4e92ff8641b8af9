"""Actions as local terms, and what the observables declare of themselves."""

import jax
import numpy as np
import pytest

from lattice_flows import Phi4
from lattice_flows.theory.local import exact_local_action
from lattice_flows.theory.measurements import FieldBatch
from lattice_flows.theory.observables import Observables
from lattice_flows.theory.phi4 import FURTHER_TERMS
from lattice_flows.theory.terms import Terms

WIDE = Terms({(1, 0): 1.5, (0, 1): 0.5, (1, -1): -0.2, (3, 0): 0.7}, {1: -0.3, 2: -1.0, 3: 0.2, 6: 0.1})
PHI = np.random.default_rng(0).normal(0.3, 1, (5, 3, 4))


def test_the_terms_are_their_formula_for_every_reader():
    links = sum(w * (np.roll(PHI, np.negative(offset), (1, 2)) - PHI) ** 2 for offset, w in WIDE.links.items())
    expected = (links - 0.3 * PHI - PHI**2 + 0.2 * PHI**3 + 0.1 * PHI**6).sum((1, 2))
    np.testing.assert_allclose(WIDE.action(PHI), expected)
    np.testing.assert_allclose(exact_local_action(WIDE, (3, 4)).action(PHI), expected)
    slope = (WIDE.action(PHI * (1 + 1e-6)) - WIDE.action(PHI * (1 - 1e-6))) / 2e-6
    np.testing.assert_allclose(WIDE.virial().action(PHI), slope, rtol=1e-7)


@pytest.mark.parametrize(
    ("links", "potential", "bounded"),
    [
        ({(1,): 1.0}, {2: -5.0, 4: -1.0, 6: 0.1}, True),
        ({(1,): 1.0}, {2: 5.0, 4: 1.0, 5: 0.1}, False),
        ({(1,): 1.0}, {2: 5.0, 4: 1.0, 6: -0.1}, False),
        ({(1,): -1.0}, {2: 4.1, 4: 0.0}, True),
        ({(1,): -1.0}, {2: 3.9, 4: 0.0}, False),
    ],
)
def test_which_terms_bound_the_field(links, potential, bounded):
    assert Terms(links, potential).bounds_the_field((6,)) == bounded


def test_isotropy_concerns_only_the_longest_axes():
    uneven = Terms({(1, 0, 0): 1.0, (0, 1, 0): 1.0, (0, 0, 1): 2.0})
    assert [uneven.is_isotropic(shape) for shape in [(8, 8, 4), (4, 4, 8), (8, 4, 8)]] == [True, True, False]
    assert Terms({(1, 1): 1.0, (1, -1): 1.0}).is_isotropic((4, 4))
    assert not Terms({(1, 0): 1.0, (0, 1): 1.0, (2, 0): 0.1}).is_isotropic((8, 8))


def test_every_observable_has_the_parity_that_it_declares_and_one_value_in_numpy_and_jax():
    theory = Phi4((3, 4), m2=-1.0, lam=2.0, **dict.fromkeys(FURTHER_TERMS, 0.01))
    definitions, terms = Observables(theory), theory.terms

    def measured(phi, spoil=0.0):
        batch = FieldBatch(phi, terms.action(phi) + spoil, terms.virial().action(phi) + spoil)
        return {entry.name: entry.of_fields(batch) for entry in definitions.measured}

    here, mirrored, spoilt = measured(PHI), measured(-PHI), measured(PHI, spoil=np.nan)
    for entry in definitions.measured:
        odd = entry.odd_part(here, terms) if entry.odd_part else 0
        np.testing.assert_allclose((here[entry.name] - mirrored[entry.name]) / 2, odd, 1e-9, 1e-12, err_msg=entry.name)
    assert [name for name in spoilt if np.isnan(spoilt[name]).any()] == ["action_density", "schwinger_dyson"]
    with jax.enable_x64(True):
        for name, value in jax.jit(measured)(PHI).items():
            np.testing.assert_allclose(value, here[name], err_msg=name)


def test_an_accelerators_way_to_shift_a_field_gives_the_same_action_and_force(monkeypatch):
    terms = Terms({(1, 0, 0): 1.0, (0, -4, 1): 0.3, (0, 0, 2): 0.7}, {2: 1.0, 4: 0.5})
    phi = np.random.default_rng(0).normal(size=(2, 5, 3, 4)).astype(np.float32)
    force = jax.grad(lambda phi: terms.action(phi).sum())
    expected = force(phi)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert "gather" in str(jax.make_jaxpr(terms.action)(phi))
    np.testing.assert_allclose(jax.jit(terms.action)(phi), terms.action(phi), rtol=1e-6)
    np.testing.assert_allclose(force(phi), expected, atol=1e-4)
