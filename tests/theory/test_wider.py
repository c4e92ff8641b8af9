"""Components, boundaries, kinetic terms and site values: their action, their refusals, and their place in a file."""

import json

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import truth
from lattice_flows import Phi4
from lattice_flows.theory.local import exact_local_action

KINDS = ["periodic", "antiperiodic", "open", "dirichlet"]


@given(shape=st.lists(st.integers(1, 4), min_size=1, max_size=3), seed=st.integers(0, 10**6))
def test_the_action_is_that_of_its_links_one_by_one(shape, seed):
    rng = np.random.default_rng(seed)
    boundary, n = rng.choice(KINDS, len(shape)).tolist(), int(rng.integers(1, 4))
    offsets = [offset.tolist() for offset in rng.integers(-3, 4, (3, len(shape))) if offset.any()]
    kinetic = [{"offset": offset, "weight": rng.normal()} for offset in offsets] if seed % 3 and offsets else None
    mu2, h = rng.normal(size=(2, *shape))
    theory = Phi4(shape, mu2=mu2, g=-1.0, c6=0.3, h=h, components=n, boundary=boundary, kinetic=kinetic)
    phi = rng.normal(size=(2, *theory.field_shape))
    sites = phi.reshape(2, -1, n)
    square = (sites**2).sum(2)
    expected = np.einsum("bxc,xy,byc->b", sites, truth.quadratic_form(shape, mu2, boundary, kinetic), sites) / 2
    expected += (-(square**2) / 4 + 0.3 * square**3 - h.ravel() * sites[..., 0]).sum(1)
    np.testing.assert_allclose(theory.action(phi), expected, atol=1e-10)
    if n == 1:
        np.testing.assert_allclose(exact_local_action(theory.terms, theory.space).action(phi), expected, atol=1e-10)
    assert Phi4(**json.loads(json.dumps(theory.to_dict()))) == theory


def test_in_the_hopping_convention_an_end_loses_only_its_hopping_term():
    phi = np.random.default_rng(0).normal(size=(1, 5))
    expected = -0.6 * phi[0, 1:] @ phi[0, :-1] + (0.6 * phi**2 + 0.2 * phi**4).sum()
    for kind in ("open", "dirichlet"):
        assert Phi4((5,), kappa=0.3, lam=0.2, boundary=kind).action(phi) == pytest.approx(expected)


def test_compiled_code_keeps_float32_and_takes_site_values_as_data():
    h = np.random.default_rng(0).normal(size=(2, 3, 4))
    first, second = (Phi4((3, 4), m2=1.0, lam=1.0, h=one, boundary="open", components=2) for one in h)
    phi, compiled = np.ones((1, 3, 4, 2), np.float32), jax.jit(lambda action, phi: action(phi))
    with jax.enable_x64(True):
        assert "f64[3,4,1] = mul" not in str(jax.make_jaxpr(first.action_pytree())(phi))
        for theory in (first, second):
            np.testing.assert_allclose(compiled(theory.action_pytree(), phi), theory.action(phi), rtol=1e-6)
    assert compiled._cache_size() == 1


@pytest.mark.parametrize("shape", [(5, 6), (30, 20)])
@pytest.mark.parametrize("boundary", [["dirichlet", "open"], ["antiperiodic", "periodic"], ["open", "open"]])
def test_a_free_field_is_refused_just_where_its_lowest_mode_turns_over(shape, boundary):
    lowest = np.linalg.eigvalsh(truth.quadratic_form(shape, 0.0, boundary))[0]
    Phi4(shape, m2=1e-4 - lowest, lam=0, boundary=boundary)
    with pytest.raises(ValueError, match="does not bound"):
        Phi4(shape, m2=-1e-4 - lowest, lam=0, boundary=boundary)


def with_nan():
    values = np.zeros((4, 4))
    values[1, 2] = np.nan
    return values


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (dict(components=17), "theory.components is 17"),
        (dict(components=2.5), "theory.components"),
        (dict(boundary="twisted"), "theory.boundary has 'twisted'"),
        (dict(boundary=["open"] * 3), "3 words for 2 axes"),
        (dict(h=np.ones((4, 5))), r"theory.h has the shape \[4, 5\]"),
        (dict(m2=with_nan()), r"theory.m2 is nan at the site \[1, 2\]"),
        (dict(h=np.ones((4, 4), complex)), "real numbers"),
        (dict(lam=np.ones((4, 4))), "theory.lam is an array"),
        (dict(c6=-1), "theory.c6 = -1"),
        (dict(kinetic=[{"offset": [1], "weight": 1}]), "each of 2 axes"),
        (dict(kinetic=[{"offset": [0, 0], "weight": 1}]), "longest step"),
        (dict(kinetic=[{"offset": [1, 0]}]), "no link"),
        (dict(kinetic=[{"offset": [1, 0], "weight": np.inf}]), "finite"),
        (dict(lam=0, kinetic=[{"offset": [1, 0], "weight": -0.3}]), "theory.kinetic leave the action"),
        (dict(m2=None, kappa=0.2, kinetic=[{"offset": [1, 0], "weight": 1}]), "does not go with theory.kappa"),
    ],
)
def test_a_mistake_is_refused_by_name(keys, message):
    with pytest.raises(ValueError, match=message):
        Phi4((4, 4), **dict(m2=1.0, lam=1.0) | keys)


def test_a_file_of_site_values_may_be_of_any_real_type_and_never_runs_code(tmp_path):
    values = np.arange(12).reshape(3, 4)
    np.save(path := tmp_path / "h.npy", np.asfortranarray(values, ">f4"))
    assert Phi4((3, 4), m2=1, lam=1, h=path) == Phi4((3, 4), m2=1, lam=1, h=values)
    np.save(path, values.astype(object))
    with pytest.raises(ValueError, match=r"h\.npy holds no numbers"):
        Phi4((3, 4), m2=1, lam=1, h=path)
