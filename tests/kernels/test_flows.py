"""Flows by fused kernels against the same flows in plain JAX, and the trial that chooses between the two."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import lattice_flows as lf
from lattice_flows.bijections import FAMILIES
from lattice_flows.flows.base import path_sample
from lattice_flows.flows.build import build_flow
from lattice_flows.flows.transfer import transfer
from lattice_flows.kernels import choice
from lattice_flows.kernels.choice import backend_here
from lattice_flows.kernels.cpu import Cpu
from lattice_flows.kernels.program import Unsupported
from lattice_flows.theory.gaussian import FreeField
from support import BACKENDS, shaken

SETTINGS = dict(architecture="multiscale", bijection=["rational"], depth=1, symmetric=True, zero_mode=False, layers=2)
SETTINGS |= dict(zero_mode_position="field", width=[3], neighbours=[5], separation=[2])
WIDE = dict(width=[23], neighbours=[11], symmetric=False, zero_mode=True)  # T then takes several blocks and turns
FAR = dict(far=[37], neighbours=[3], symmetric=False)
WELLS = dict(wells=True, far=[2])
VECTORS = dict(components=3, far=[4], symmetric=False, zero_mode=True, boundary=["open", "antiperiodic"])
VECTORS |= dict(final_sites="weighted")
CHECKERBOARD = dict(architecture="checkerboard", symmetric=False)
QUICK = {"xla_backend_optimization_level": 0}
OWN = next(iter(BACKENDS))


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def flow_of(shape, components=1, **changes):
    return shaken(build_flow(FreeField(shape, 2.0, 0.5, 0.3, components=components), seed=0, **SETTINGS | changes))


def everything(flow):
    """Samples, the density of tame and of wild fields, and the gradients of both ways to train."""
    structure, weights, tables = nnx.split(flow, nnx.Param, ...)
    noise = np.random.default_rng(2).normal(size=(19, *flow.shape, *flow.site_shape)).astype(np.float32)
    wild = noise * np.geomspace(1, 1e6, 19).reshape(-1, *[1] * (noise.ndim - 1))
    wild[0].flat[0], wild[1].flat[-1] = np.nan, np.inf

    def losses(weights):
        flow = nnx.merge(structure, weights, tables)
        phi, log_q, _ = path_sample(flow, jax.random.key(0), 19)
        return (phi**4).sum() + log_q.sum() - flow.log_prob(noise).sum()

    gradients = jax.tree.leaves(jax.grad(losses)(weights))
    return flow.sample(jax.random.key(0), 19), flow.log_prob(wild), gradients


@pytest.mark.parametrize(
    ("backend", "shape", "changes"),
    [
        (OWN, (9, 7), WIDE),
        (OWN, (3, 5), CHECKERBOARD),
        (OWN, (10, 10), FAR),
        (OWN, (8, 9), VECTORS),
        *(slow(name, (8, 9), dict(components=2)) for name in BACKENDS),
        *(slow(name, (9, 8), WELLS) for name in BACKENDS),
        *(slow(name, (9, 7), WIDE) for name in list(BACKENDS)[1:]),
        *(slow(name, (13, 11), CHECKERBOARD) for name in BACKENDS),
        *(slow(OWN, (3, 2), dict(bijection=[family])) for family in FAMILIES),
    ],
)
def test_values_and_gradients_are_those_of_plain_jax(backend, shape, changes):
    flow, compiled = flow_of(shape, **changes), jax.jit(everything, compiler_options=QUICK)
    with jax.enable_x64(True):
        fused, plain = (jax.device_get(compiled(flow.using(one))) for one in (BACKENDS[backend], None))
    for ours, theirs in zip(fused[0], plain[0], strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=2e-4)
    assert not np.isfinite([fused[1][:2], plain[1][:2]]).any()
    np.testing.assert_allclose(fused[1][2:], plain[1][2:], rtol=1e-4)
    for ours, theirs in zip(fused[2], plain[2], strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=2e-4 * abs(theirs).max())


def test_a_direct_call_is_fused_and_exactly_symmetric_and_a_transformed_one_is_plain(model):
    phi, log_q = model.flow.sample(jax.random.key(0), 50)
    fused = model.flow.using(backend_here())
    np.testing.assert_array_equal(log_q, fused.sample(jax.random.key(0), 50)[1])
    np.testing.assert_array_equal(fused.log_prob(phi), fused.log_prob(-phi))
    value, slope = jax.jvp(model.flow.log_prob, (phi,), (phi,))  # no kernel has a forward derivative
    np.testing.assert_allclose(value, log_q, atol=1e-4)
    np.testing.assert_allclose(
        slope, jax.grad(lambda f: fused.log_prob(f * phi).sum())(jnp.ones((50, 1, 1))).ravel(), atol=1e-3
    )


@pytest.mark.slow
def test_log_q_keeps_its_precision_on_a_large_lattice():
    theory = lf.Phi4((512, 512), m2=-4.0, lam=4.26)
    parent = lf.load_model("phi4-128")
    flow = build_flow(dataclasses.replace(parent.free, shape=theory.shape), seed=0, **parent.settings.flow.to_dict())
    transfer(parent.flow, flow, scale=1.0)
    with jax.enable_x64(True):
        phi, log_q = flow.using(backend_here()).sample(jax.random.key(0), 4)
        exact = shaken(flow, np.float64, size=0).using(None).log_prob(phi.astype(float))
    np.testing.assert_allclose(log_q, exact, rtol=0, atol=0.01)


@dataclasses.dataclass(frozen=True)
class Unseen(Cpu):
    is_tested = False


@pytest.fixture
def unseen(monkeypatch, tmp_path):
    """Hardware that needs a trial, with a cache of its own."""
    backend, cache = Unseen(*dataclasses.astuple(Cpu.here())), jax.config.values["jax_compilation_cache_dir"]
    monkeypatch.setattr(choice, "backend_here", lambda: backend)
    monkeypatch.setattr(choice, "_verdicts", {})
    jax.config.update("jax_compilation_cache_dir", str(tmp_path))
    yield
    jax.config.update("jax_compilation_cache_dir", cache)


def trial(kind, fused, *, slower="plain"):
    """As in a new process. `fused` stands for the kernels' result, and whichever is `slower` does needless work."""

    def work(backend):
        if slower == ("fused" if backend else "plain"):
            np.linalg.eigh(np.ones((300, 300)))
        return fused() if backend else np.arange(5.0)

    choice._verdicts.clear()
    return choice.better_backend(kind, work) is not None


def failing(error):
    def work():
        raise error

    return work


def test_new_hardware_gets_the_kernels_only_if_they_agree_and_are_faster(unseen):
    assert not trial("slow", lambda: np.arange(5.0), slower="fused")
    assert not trial("unsupported", failing(Unsupported()))
    for wrong in (np.arange(5.0) * 1.01, np.array([0, 1, 2, 3, np.nan])):
        with pytest.warns(UserWarning, match="other results"):
            assert not trial("work", wrong.copy)
    with pytest.warns(UserWarning, match="out of memory"):
        assert not trial("work", failing(RuntimeError("out of memory")))
    assert trial("work", lambda: np.arange(5.0) + 1e-6)  # a failure is not held against it
    assert trial("work", failing(RuntimeError()))  # and a pass is remembered


def test_no_trial_begins_inside_a_users_jit(unseen, model):
    key = jax.random.key(0)
    assert jax.jit(lambda factor: factor * model.flow.sample(key, 3)[1])(2.0).shape == (3,)
    assert not choice._verdicts
