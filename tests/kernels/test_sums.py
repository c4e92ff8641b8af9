"""Sums over the sites and leapfrog steps by a kernel, against the same functions in plain JAX."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lattice_flows as lf
from lattice_flows.kernels import sums
from lattice_flows.kernels.choice import backend_for_sums
from lattice_flows.kernels.maps import repeated
from lattice_flows.kernels.sums import with_fused_sums
from lattice_flows.sampling.recording import Instruments
from lattice_flows.theory.observables import Observables

pytestmark = pytest.mark.skipif(backend_for_sums() is None, reason="XLA makes the sums on this device")
FIELD = np.random.default_rng(0).normal(size=(5, 6))
FUNCTIONS = {  # of one 5×6 field, and whether XLA is left with no sum over its 30 sites
    "far links": (lambda f: jnp.sum((jnp.roll(f, (2, -1), (0, 1)) - f) ** 2 + f**6), True),
    "open boundaries": (lambda f: jnp.sum((f[1:] - f[:-1]) ** 2) + jnp.sum(f[:, ::2] * f[::-1, 1::2]), True),
    "a random field": (lambda f: jnp.mean(FIELD * f + jnp.where(f > 0.3, f, -2 * f) * FIELD[0]), True),
    "a transpose": (lambda f: jnp.sum(f[:, :5].T * f[:, 1:] ** 2), True),
    "counts": (lambda f: jnp.sum(f > 0) / 2, True),
    "rows and columns": (lambda f: jnp.sum(f.sum(0) ** 2) * jnp.sum(jnp.sin(f.sum(1))), True),
    "single precision": (lambda f: jnp.sum(jnp.exp(f.astype(jnp.float32) / 8)).round(2), True),
    "a cosine": (lambda f: jnp.sum(jnp.cos(f)) + jnp.sum(f * f), False),
    "about the mean": (lambda f: jnp.sum((f - f.mean()) ** 4), False),
    "unlike halves": (lambda f: jnp.sum(jnp.concatenate([f[:2] ** 2, 3 * f[2:]]) * f), False),
    "padding": (lambda f: jnp.sum(jnp.pad(f, ((1, 0), (0, 0)), constant_values=2)[:-1] * f), False),
    "a matrix and a loop": (lambda f: jax.lax.fori_loop(0, 2, lambda _, s: s + jnp.sum(f @ f.T), 0.0), False),
    "a turning broadcast": (lambda f: jnp.sum(jax.lax.broadcast_in_dim(f[:, :5], (5, 5), (1, 0)) * FIELD[:, :5]), True),
    "counts by column": (lambda f: (f > 0).sum(0).max() / 2, True),
    "an empty slice": (lambda f: jnp.sum(((f[5:] - f[:-5]) ** 2).sum(1)), False),
    "twelve smearings": (lambda f: jnp.sum(functools.reduce(smeared, range(12), f) ** 2), False),
    "a callback": (lambda f: jax.debug.callback(lambda _: None, f) or jnp.sum(f), False),
    "a constant": (lambda f: 2.0, True),
}


def smeared(f, _):
    return 0.6 * f + 0.1 * sum(jnp.roll(f, step, axis) for step in (1, -1) for axis in (0, 1))


def fields(count, shape):
    phi = np.random.default_rng(1).normal(size=(count, *shape)).astype(np.float32)
    phi[0].flat[0], phi[1].flat[-1] = np.nan, np.inf
    return phi


@pytest.mark.parametrize("name", FUNCTIONS)
def test_any_function_of_a_field_keeps_its_value(name):
    function, is_fused = FUNCTIONS[name]

    def plain(phi):
        return jax.vmap(function)(phi.astype(float))

    with jax.enable_x64(True):
        fused, phi = jax.jit(lambda phi: with_fused_sums(backend_for_sums(), plain, phi)), fields(21, (5, 6))
        np.testing.assert_allclose(fused(phi), plain(phi), rtol=1e-12, atol=1e-12)
        assert (not re.search("tensor<21x(1x)?5x6xf64>", fused.lower(phi).as_text())) == is_fused


@pytest.mark.parametrize(
    ("action", "shape", "is_fused"),
    [
        (FUNCTIONS["far links"][0], (5, 6), True),
        (FUNCTIONS["a random field"][0], (5, 6), True),
        (FUNCTIONS["a transpose"][0], (5, 6), False),
        (FUNCTIONS["open boundaries"][0], (5, 6), False),
        (FUNCTIONS["about the mean"][0], (5, 6), False),
        *((lambda f, s=s: lf.Phi4(s, m2=-1.3, lam=0.7, h=0.2).action(f[None])[0], s, True) for s in [(1,), (2, 1, 3)]),
    ],
)
def test_leapfrog_steps_are_those_of_plain_jax(action, shape, is_fused):
    force = jax.vmap(jax.grad(lambda f: -action(f).astype(f.dtype)), -1, -1)

    def leapfrog(f, p, step):
        p = p + step * force(f)
        return f + step * p, p

    def run(backend, count):
        return repeated(backend, count, leapfrog, start, np.linspace(0.01, 0.05, 21, dtype=np.float32))

    start = tuple(0.5 * np.random.default_rng(0).normal(size=(2, *shape, 21)).astype(np.float32))
    fused, plain = (jax.jit(functools.partial(run, backend)) for backend in (backend_for_sums(), None))
    for count in (0, 1, 2, 7):
        np.testing.assert_allclose(fused(count), plain(count), rtol=1e-5, atol=1e-5)
    assert ("while" not in fused.lower(1).as_text()) == is_fused


@pytest.mark.parametrize("shape", [(1,), (2, 1, 3), (7, 7), (2, 3, 2, 3)])
def test_the_standard_measurements_agree(shape):
    theory, phi = lf.Phi4(shape, m2=-1.3, lam=0.7, h=0.2), fields(40, shape)
    instruments = Instruments.of(theory, Observables(theory).measured, {})
    with jax.enable_x64(True):
        fused, plain = (jax.jit(one.read)(phi) for one in (instruments, instruments._replace(backend=None)))
    for name, values in plain.observables.items():
        tolerance = 1e-5 if name in ("magnetization", "structure_factor") else 1e-12  # slices are added in float32
        np.testing.assert_allclose(fused.observables[name], values, rtol=tolerance, atol=tolerance, err_msg=name)
    np.testing.assert_allclose(fused.slice_power[2:], plain.slice_power[2:], rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("fault", [lambda totals: [2 * total for total in totals], lambda _: 1 / 0])
def test_a_users_functions_are_fused_only_if_that_gives_their_values(fault, monkeypatch):
    theory = lf.CustomAction((5, 6), FUNCTIONS["far links"][0], "far links")
    measured, add_up = Observables(theory).measured, sums.add_up
    assert Instruments.of(theory, measured, {}).backend
    monkeypatch.setattr(sums, "add_up", lambda *arguments: fault(add_up(*arguments)))
    assert Instruments.of(theory, measured, {}).backend is None
    assert Instruments.of(lf.Phi4((5, 6), m2=1.0, lam=1.0), measured, {"own": jnp.sum}).backend is None
