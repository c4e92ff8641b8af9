"""Both architectures, with weights far from their start."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from scipy import linalg, stats

from lattice_flows.device import noise
from lattice_flows.device.compiling import KEEP_BARRIERS
from lattice_flows.flows import ZeroMode, get_arrays, multiscale
from lattice_flows.flows.base import PathSample
from lattice_flows.flows.build import build_flow
from lattice_flows.flows.spectrum import Spectrum
from lattice_flows.flows.transfer import match_stencils, teachers, transfer
from lattice_flows.theory.gaussian import FreeField
from support import shaken

OPTIONS = KEEP_BARRIERS | {"xla_backend_optimization_level": 0}
SETTINGS = dict(architecture="multiscale", bijection=["rational"], depth=1, symmetric=True, zero_mode=True, layers=3)
SETTINGS |= dict(zero_mode_position="field", width=[3], neighbours=[5], separation=[2])
CASES = {
    "multiscale-odd-sides": ((9, 7), {}),
    "multiscale-3d-asymmetric": ((2, 3, 4), dict(symmetric=False, zero_mode_position="latent", bijection=["sinh"])),
    "multiscale-far": ((10, 8), dict(far=[[7, 0], 4], width=[[3, 2], 3], separation=[[4, 2]])),
    "multiscale-wells": ((5, 4), dict(wells=True, far=[3], symmetric=False)),
    "multiscale-walls": ((9, 8), dict(boundary=["open", "antiperiodic"], final_sites="weighted", far=[3], phases=2)),
    "multiscale-by-site": ((7, 6), dict(by_site=True, final_sites="none", symmetric=False)),
    "checkerboard-odd-sides": ((3, 5), dict(architecture="checkerboard", zero_mode_position="latent")),
    "checkerboard-4d": ((2, 2, 2, 2), dict(architecture="checkerboard", symmetric=False, bijection=["cubic"])),
}


def run(function, *arguments):
    with jax.enable_x64(True):
        return jax.device_get(jax.jit(function, compiler_options=OPTIONS)(*arguments))


def flow_of(shape, dtype=np.float32, components=1, **changes):
    return shaken(
        build_flow(FreeField(shape, 2.0, 0.5, 0.3, components=components), seed=0, **SETTINGS | changes), dtype
    )


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 2e-3), (np.float64, 1e-9)])
@pytest.mark.parametrize("case", CASES)
def test_log_prob_is_the_density_of_sample_and_has_the_symmetry(case, dtype, tolerance):
    shape, changes = CASES[case]

    def both(flow):
        phi, log_q = flow.sample(jax.random.key(0), 32)
        return phi, log_q, flow.log_prob(jnp.concatenate([phi, -phi])).reshape(2, -1)

    phi, log_q, (log_prob, mirrored) = run(both, flow_of(shape, dtype, **changes))
    assert (phi.shape, phi.dtype, log_q.dtype) == ((32, *shape), dtype, np.float64)
    np.testing.assert_allclose(log_prob, log_q, rtol=0, atol=tolerance)
    assert np.array_equal(mirrored, log_prob) == changes.get("symmetric", True)


@pytest.mark.parametrize("changes", [{}, dict(architecture="checkerboard"), dict(wells=True), dict(phases=2)], ids=str)
def test_the_density_integrates_to_one_and_describes_the_samples(changes):
    x, step = np.linspace(-12, 12, 600, retstep=True)
    grid = np.stack(np.meshgrid(x, x), -1).reshape(-1, 2)
    flow = flow_of((2,), symmetric=False, **changes)
    log_q, (phi, _) = run(lambda flow: (flow.log_prob(grid), flow.sample(jax.random.key(0), 50_000)), flow)
    mass = np.exp(log_q) * step**2
    assert mass.sum() == pytest.approx(1, abs=1e-4)
    edges = [-13, *(x[[280, 300, 320]] + step / 2), 13]
    expected = np.histogram2d(*grid.T, edges, weights=mass)[0] / mass.sum() * len(phi)
    found = np.histogram2d(*phi.clip(-12, 12).T, edges)[0]
    few = expected <= max(100, expected.min())  # χ² needs several counts in each cell
    assert stats.chisquare(*([*cells[~few], cells[few].sum()] for cells in (found, expected))).pvalue > 1e-3


@pytest.mark.parametrize("symmetric", [True, False])
def test_a_vector_flow_is_equivariant_and_its_density_is_that_of_its_jacobian(symmetric, monkeypatch):
    """A flow for a field in an external one keeps the rotations that leave the first component alone."""
    shape, rng = (6, 7), np.random.default_rng(0)
    flow = flow_of(shape, np.float64, 3, symmetric=symmetric, far=[3], bijection=["rational", "sinh"], depth=2)
    rows = np.asarray(flow.row_of_site[...])

    def from_noise(noise):
        padded = jnp.zeros((flow.tiers[-1].span.stop, 3, 1)).at[rows].set(noise.reshape(-1, 3, 1))
        monkeypatch.setattr(multiscale, "normal", lambda *args, skip: padded[skip // 2 :][: args[2][0]])
        phi, log_q = flow._to_field(*flow._sample(None, 1))
        return phi.ravel(), (phi, log_q)

    noise, turn = rng.normal(size=42 * 3), stats.ortho_group.rvs(3, random_state=0)
    across = linalg.block_diag(1, stats.ortho_group.rvs(2, random_state=0))
    jacobian, (phi, log_q) = run(jax.jacfwd(from_noise, has_aux=True), noise)
    assert log_q[0] == pytest.approx(stats.norm.logpdf(noise).sum() - np.linalg.slogdet(jacobian)[1], abs=1e-8)
    plain, turned, turned_across = run(flow.log_prob, np.concatenate([phi, phi @ turn, phi @ across]))
    np.testing.assert_allclose([plain, turned_across], log_q[0], atol=1e-8)
    assert (abs(turned - plain) < 1e-8) == symmetric


def test_an_antiperiodic_flow_does_not_see_where_the_boundary_is():
    """All its sites but the coarse ones are alike under a shift by half the lattice."""
    flow = flow_of((16, 16), np.float64, boundary=["antiperiodic", "periodic"], final_sites="weighted", far=[3])
    phi = np.random.default_rng(0).normal(size=(1, 16, 16))
    shifted = np.concatenate([phi[:, 8:], -phi[:, :8]], 1)

    def of_later_sites(flow, phi):
        coarse = flow._from_field(phi)[flow.site_of_row[:16]]
        return flow.log_prob(phi) - flow._coarse_log_prob(coarse)

    here, there, rolled = run(of_later_sites, flow, np.concatenate([phi, shifted, np.roll(phi, 8, 1)]))
    assert abs(here - there) < 1e-8 < 1 < abs(here - rolled)


def test_far_neighbours_start_with_the_free_fields_own_weights():
    """With a far reach over the whole lattice and no two sites drawn together, the untrained flow is that field."""
    free = FreeField((8, 8), 2.0, 0.5)
    flow = build_flow(free, seed=0, **SETTINGS | dict(neighbours=[2], far=[30], separation=[256]))
    phi, log_q = run(lambda flow: flow.sample(jax.random.key(0), 8), flow)
    power = abs(np.fft.fft2(phi, norm="ortho")) ** 2
    np.testing.assert_allclose(
        log_q, -(power / free.spectrum + np.log(2 * np.pi * free.spectrum)).sum((1, 2)) / 2, 1e-4
    )


def test_zero_mode_moves_only_the_mean_and_knows_its_jacobian():
    layer, x = shaken(ZeroMode("field", ("sinh", "rational")), np.float64), np.random.default_rng(0).normal(size=(6, 1))

    def everything(layer, x):
        y, log_det = layer.forward(x)
        return y, log_det, layer.inverse(y), layer.forward(-x)[0], jax.jacfwd(lambda x: layer.forward(x)[0])(x)

    y, log_det, (back, back_log_det), mirrored, jacobian = run(everything, layer, x)
    assert np.ptp(y - x) < 1e-14 < 1e-3 < abs(y - x).min()
    np.testing.assert_allclose(log_det, np.linalg.slogdet(jacobian.reshape(6, 6))[1], rtol=1e-10)
    np.testing.assert_allclose([*back, back_log_det, *mirrored], [*x, -log_det, *-y], rtol=1e-10)


@pytest.mark.parametrize("shape", [(4, 4), (5, 5), (4, 6), (3, 2, 2, 3)])
def test_the_spectrum_counts_every_mode_once(shape):
    layer = shaken(Spectrum(FreeField(shape, mass2=0.3)), np.float64)
    matrix, log_det = run(lambda layer: layer.scale(np.eye(np.prod(shape)), inverse=False), layer)
    assert log_det == pytest.approx(np.linalg.slogdet(matrix)[1], abs=1e-10)


@pytest.mark.parametrize("components", [1, 2])
def test_the_one_sweep_path_gradient_is_the_plain_one(components):
    def loss(flow, sample):
        return (jnp.sum(sample.phi**4) + sample.log_q.sum()) / 8

    def gradients(flow):
        key = jax.random.key(0)

        def plain(flow):
            phi = flow.sample(key, 8)[0]
            return loss(flow, PathSample(phi, jax.lax.stop_gradient(flow).log_prob(phi)))

        return nnx.grad(lambda flow: loss(flow, flow.path_sample(key, 8)))(flow), nnx.grad(plain)(flow)

    quick, plain = (
        np.concatenate([leaf.ravel() for leaf in jax.tree.leaves(tree)])
        for tree in run(gradients, flow_of((4, 4), np.float64, components, zero_mode=False))
    )
    assert np.linalg.norm(plain) > 1
    np.testing.assert_allclose(quick, plain, atol=1e-9)


@pytest.mark.parametrize("case", CASES)
def test_transfer_to_the_same_lattice_keeps_the_learnt_weights(case):
    shape, changes = CASES[case]
    old, new = flow_of(shape, **changes), build_flow(FreeField(shape), seed=1, **SETTINGS | changes)
    transfer(old, new, scale=1.0)
    pairs = zip(old.tiers, new.tiers, strict=True) if hasattr(old, "tiers") else [(old, new)]
    for a, b in pairs:
        # Only the product of the far weights and their column in T is fixed.
        expected, found = (
            jax.tree.leaves((c.stencil_weights()._replace(far=c.whole_taps(), feed=None), c.head_weights()))
            for c in (a.conditioner, b.conditioner)
        )
        for value, copy in zip(expected, found, strict=True):
            np.testing.assert_allclose(copy, value, atol=1e-5)
    np.testing.assert_array_equal(new.zero_mode.raw[...], old.zero_mode.raw[...])


@pytest.mark.parametrize(("small", "large"), [((8, 8), (32, 32)), ((15, 16), (6, 7)), ((2, 2), (9, 9)), ((1,), (70,))])
def test_transfer_between_any_lattices_carries_the_shared_weights(small, large):
    old, new = flow_of(small, width=[2, 3, 4]), flow_of(large, width=[2, 3, 4])
    transfer(old, new, scale=1.0)
    np.testing.assert_equal(*(get_arrays(flow.tiers[0].conditioner.heads) for flow in (old, new)))
    assert all(np.isfinite(array).all() for array in get_arrays(new).values())


def taps_by_offset(flow, number):
    """For each network of a tier, the column of T at each offset, in units of its stencil's spacing."""
    taps = np.asarray(flow.tiers[number].conditioner.stencil_weights().taps)
    for offsets, matrix in zip(np.asarray(flow.geometries[number][...]), taps, strict=True):
        spacing = np.gcd.reduce(offsets.ravel())
        yield {tuple(offset // spacing): column for offset, column in zip(offsets, matrix.T, strict=True)}


def test_transfer_gives_each_tap_to_the_same_offset_in_the_same_geometry():
    """The larger lattice's middle tier has one level more, so each geometry occurs there at two spacings."""
    settings = dict(neighbours=[8], separation=[4, 4], width=[3])
    old, new = flow_of((16, 16), **settings), flow_of((32, 32), **settings)
    transfer(old, new, scale=1.0)
    matched = 0
    for pupil in taps_by_offset(new, 1):
        for teacher in taps_by_offset(old, 1):
            if pupil.keys() == teacher.keys():
                np.testing.assert_allclose([pupil[offset] for offset in teacher], list(teacher.values()), atol=1e-5)
                matched += 1
    assert matched >= len(new.geometries[1]) > len(old.geometries[1]) > 4


def test_stencils_are_matched_by_their_offsets_and_not_by_their_order():
    left, right, up, down, corner, absent = (0, -1), (0, 1), (1, 0), (-1, 0), (1, 1), (0, 0)
    old = np.array([[left, right, corner], [up, down, corner]])
    network, column, _ = match_stencils(old, 2 * np.array([[down, up, absent], [corner, right, (-3, 0)]]))
    assert (network.tolist(), column.tolist()) == ([1, 0], [[1, 0, -1], [2, 1, -1]])


def test_tiers_pair_off_from_the_finest():
    assert teachers(4, 6) == {0: 0, 1: 1, 2: 1, 3: 1, 4: 2, 5: 3}
    assert teachers(5, 3) == {0: 0, 1: 3, 2: 4}
    assert teachers(2, 4) == {0: 0, 3: 1}


def test_noise_is_normal_white_and_continues_its_stream():
    key = jax.random.key(3)
    z, later = run(
        lambda: (
            noise.drawn(noise.normal_pair, key, (10**6,), np.float32),
            noise.drawn(noise.normal_pair, key, (18,), np.float32, skip=50),
        )
    )
    assert stats.kstest(z, "norm").pvalue > 1e-3
    assert abs((abs(z) > 3.5).sum() - 465) < 4 * 465**0.5
    for power in (z, z * z - 1):
        assert max(abs(np.corrcoef(power[:-lag], power[lag:])[0, 1]) for lag in (1, 2, 64, 128)) < 4e-3
        assert abs(np.corrcoef(*power.reshape(2, -1))[0, 1]) < 4 / 500_000**0.5  # the two numbers of each place
    np.testing.assert_allclose(later.reshape(2, 9), z.reshape(2, -1)[:, 50:59], rtol=1e-6)


def test_threefry_is_the_published_cipher():
    from jax.extend.random import threefry_2x32

    key, counter = np.array([123, 456789], np.uint32), np.arange(5, dtype=np.uint32)
    expected = threefry_2x32(key, np.concatenate([np.full(5, 2**32 - 1, np.uint32), counter]))
    np.testing.assert_array_equal(np.concatenate(run(noise.threefry, key, counter)), expected)
