"""Actions as local terms, and what the observables declare of themselves."""

from functools import partial

import jax
import numpy as np
import pytest

from lattice_flows import Phi4
from lattice_flows.theory.local import exact_local_action
from lattice_flows.theory.measurements import FieldBatch
from lattice_flows.theory.observables import Observables
from lattice_flows.theory.phi4 import FURTHER_TERMS
from lattice_flows.theory.space import Space
from lattice_flows.theory.terms import Terms

WIDE = Terms({(1, 0): 1.5, (0, 1): 0.5, (1, -1): -0.2, (3, 0): 0.7}, {1: -0.3, 2: -1.0, 3: 0.2, 6: 0.1})
PHI = np.random.default_rng(0).normal(0.3, 1, (5, 3, 4))
SPACE = Space((3, 4))


def test_the_terms_are_their_formula_for_every_reader():
    links = sum(w * (np.roll(PHI, np.negative(offset), (1, 2)) - PHI) ** 2 for offset, w in WIDE.links.items())
    expected = (links - 0.3 * PHI - PHI**2 + 0.2 * PHI**3 + 0.1 * PHI**6).sum((1, 2))
    np.testing.assert_allclose(WIDE.action(PHI, SPACE), expected)
    np.testing.assert_allclose(exact_local_action(WIDE, SPACE).action(PHI), expected)
    slope = (WIDE.action(PHI * (1 + 1e-6), SPACE) - WIDE.action(PHI * (1 - 1e-6), SPACE)) / 2e-6
    np.testing.assert_allclose(WIDE.virial().action(PHI, SPACE), slope, rtol=1e-7)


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
    assert Terms(links, potential).bounds_the_field(Space((6,))) == bounded


def test_correlators_are_averaged_only_over_longest_axes_that_are_alike():
    def time_axes(shape, weights, **keys):
        kinetic = [{"offset": offset, "weight": weight} for offset, weight in weights.items()]
        return Phi4(shape, m2=1.0, lam=1.0, kinetic=kinetic, **keys).space.time_axes

    uneven = {(1, 0, 0): 1.0, (0, 1, 0): 1.0, (0, 0, 1): 2.0}
    assert [time_axes(shape, uneven) for shape in [(8, 8, 4), (4, 4, 8), (8, 4, 8)]] == [(0, 1), (2,), (2,)]
    assert time_axes((4, 4), {(1, 1): 1.0, (-1, 1): 1.0}) == (0, 1)
    assert time_axes((8, 8), {(1, 0): 1.0, (0, 1): 1.0, (2, 0): 0.1}) == (1,)
    assert time_axes((8, 8), {(1, 0): 1.0, (0, 1): 1.0}, boundary=["antiperiodic", "periodic"]) == (1,)


@pytest.mark.parametrize("keys", [{}, dict(components=3, h=PHI[0], m2=PHI[1], boundary=["open", "antiperiodic"])])
def test_every_observable_has_the_parity_that_it_declares_and_one_value_in_numpy_and_jax(keys):
    theory = Phi4((3, 4), **dict(m2=-1.0, lam=2.0) | dict.fromkeys(FURTHER_TERMS, 0.01) | keys)
    definitions, terms, space = Observables(theory), theory.terms, theory.space
    fields = np.random.default_rng(1).normal(0.3, 1, (5, *theory.field_shape))

    def measured(phi, spoil=0.0):
        parts = {name: part.action(phi, space) for name, part in theory.part_terms.items()}
        batch = FieldBatch(phi, space, theory.action(phi) + spoil, terms.virial().action(phi, space) + spoil, parts)
        return {entry.name: entry.of_fields(batch) for entry in definitions.measured}

    here, mirrored, spoilt = measured(fields), measured(-fields), measured(fields, spoil=np.nan)
    for entry in definitions.measured:
        odd = entry.odd_part(here, terms) if entry.odd_part else 0
        np.testing.assert_allclose((here[entry.name] - mirrored[entry.name]) / 2, odd, 1e-9, 1e-12, err_msg=entry.name)
    assert [name for name in spoilt if np.isnan(spoilt[name]).any()] == ["action_density", "schwinger_dyson"]
    with jax.enable_x64(True):
        for name, value in jax.jit(measured)(fields).items():
            np.testing.assert_allclose(value, here[name], err_msg=name)


def test_an_accelerators_way_to_shift_a_field_gives_the_same_action_and_force(monkeypatch):
    terms = Terms({(1, 0, 0): 1.0, (0, -4, 1): 0.3, (0, 0, 2): 0.7}, {2: 1.0, 4: 0.5})
    phi = np.random.default_rng(0).normal(size=(2, 5, 3, 4)).astype(np.float32)
    action = partial(terms.action, space=Space((5, 3, 4)))
    force = jax.grad(lambda phi: action(phi).sum())
    expected = force(phi)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert "gather" in str(jax.make_jaxpr(action)(phi))
    np.testing.assert_allclose(jax.jit(action)(phi), action(phi), rtol=1e-6)
    np.testing.assert_allclose(force(phi), expected, atol=1e-4)
