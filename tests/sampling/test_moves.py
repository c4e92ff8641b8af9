"""Every reference move, alone, on fields drawn exactly from the target."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lattice_flows as lf
from lattice_flows.kernels.choice import backend_for_sums
from lattice_flows.sampling.moves.base import InTurn, Target, Turn
from lattice_flows.sampling.moves.overrelaxation import Overrelax
from lattice_flows.sampling.moves.reference import REFERENCE_MOVES, Slide
from lattice_flows.theory.landscape import Barriers, Wells, explore
from lattice_flows.theory.local import exact_local_action

MOVES = [member for move in REFERENCE_MOVES for member in (move.moves if isinstance(move, InTurn) else [move])]
ACROSS_BARRIERS = ("sites", "clusters", "jump", "sign")
CHAINS = 20_000


def action(phi):
    """Three tilted wells. The last terms are ones that links and a potential cannot fit."""
    wells = 0.6 * phi**2 * (phi**2 - 4) ** 2 - 0.3 * phi
    return jnp.sum(0.3 * (jnp.roll(phi, 1) - phi) ** 2 + wells) + 0.05 * jnp.prod(phi) ** 2 - 0.2 * jnp.prod(phi)


def of_vectors(phi):
    """A well at zero and a tilted ring, with a term that is no O(3) invariant."""
    square = (phi**2).sum(1)
    wells = square * (0.6 * (square - 2.2) ** 2 + 0.6) - 0.3 * phi[:, 0]
    return 0.4 * jnp.sum((phi[0] - phi[1]) ** 2) + wells.sum() + 0.2 * phi[0, 1] * phi[1, 2]


THEORIES = {
    "three wells": lf.CustomAction((3,), action, "three wells"),
    "own vectors": lf.CustomAction((2,), of_vectors, "ring", components=3),
    "vectors": lf.Phi4((2,), m2=3.6, lam=-3.0, c6=0.6, h=np.array([0.8, -0.3]), components=2, boundary="open"),
}


def drawn_exactly(theory):
    """So few numbers can be drawn from a box, by rejection."""
    action, rng, fields, lowest = theory.host_action(), np.random.default_rng(0), [], None
    while sum(map(len, fields)) < CHAINS:
        box = rng.uniform(-2.6, 2.6, (10**6, *theory.field_shape))
        values = action(box)
        lowest = values.min() - 0.3 if lowest is None else lowest
        fields.append(box[rng.exponential(size=len(box)) > values - lowest])
    return np.concatenate(fields)[:CHAINS]


@pytest.fixture(
    scope="module", params=[pytest.param(n, marks=[pytest.mark.slow] * (n == "own vectors")) for n in THEORIES]
)
def exact(request):
    theory = THEORIES[request.param]
    landscape = explore(theory)
    if theory.space.is_vector:  # their wells are so shallow that both fits would slide into one
        fits = [replace(landscape.free, stiffness=4.0, mass2=mass2, mean=mean) for mass2, mean in [(1, 0.3), (2, 1.3)]]
        landscape = landscape._replace(barriers=landscape.barriers._replace(wells=Wells.of(fits)))
    return theory, landscape, drawn_exactly(theory)


on_both_backends = pytest.mark.parametrize(
    "backend", [pytest.param(None, marks=pytest.mark.slow), backend_for_sums()], ids=["plain", "fused"]
)


@on_both_backends
@pytest.mark.parametrize("move", [m for m in MOVES if not isinstance(m, Overrelax | Slide)], ids=lambda move: move.name)
def test_a_move_keeps_the_distribution_and_its_state_unless_it_adapts(move, backend, exact):
    assert_keeps_the_distribution(move, backend, *exact)


def links(*weighted):
    return [{"offset": offset, "weight": weight} for offset, weight in weighted]


BY_SITE = dict(m2=np.array([-1.5, 0.5, -2.5]), h=np.array([0.7, -0.2, 0.4]), lam=-0.3, c6=0.4)
EXACT_AND_SCALAR = {
    "alike": lf.Phi4((3,), m2=-2.0, lam=1.0, h=0.3),
    "twisted": lf.Phi4((3,), boundary="antiperiodic", kinetic=links(([1], 0.8), ([2], -0.1)), **BY_SITE),
    "open": lf.Phi4((3,), boundary="open", **BY_SITE),
    "sides of two": lf.Phi4((2, 1, 2), m2=-1.0, lam=1.0, boundary=["dirichlet", "periodic", "periodic"]),
}


@on_both_backends
@pytest.mark.parametrize("theory", EXACT_AND_SCALAR.values(), ids=EXACT_AND_SCALAR)
def test_overrelaxation_keeps_the_distribution(theory, backend):
    start = drawn_exactly(theory).astype(np.float32)
    assert_keeps_the_distribution(Overrelax(), backend, theory, explore(theory), start)


@pytest.mark.parametrize(
    "theory",
    [
        EXACT_AND_SCALAR["twisted"],
        lf.Phi4((2, 2), m2=-3.0, lam=1.0, h=0.5, boundary="antiperiodic"),
        lf.Phi4((2,), m2=-2.0, lam=1.0, h=0.8, components=2, boundary="antiperiodic"),
    ],
    ids=["by site", "two axes", "vectors"],
)
def test_sliding_keeps_a_distribution_that_is_not_invariant_under_it(theory):
    assert_keeps_the_distribution(Slide(), backend_for_sums(), theory, explore(theory), drawn_exactly(theory))


@pytest.mark.parametrize("shape", [(6, 4), (5, 7), (3, 5, 4)])
def test_overrelaxation_keeps_a_massless_action_and_is_the_same_in_plain_jax(shape):
    """Then every reflection is accepted, and the action would change if two linked sites moved at once."""
    kinetic = links(
        *((unit, 1.0) for unit in np.eye(len(shape), dtype=int).tolist()), ([2] + [1] * len(shape[1:]), 0.3)
    )
    theory = lf.Phi4(shape, m2=1e-12, lam=0.0, kinetic=kinetic)
    barriers = Barriers(exact_local_action(theory.terms, theory.space), np.zeros(1), None, np.array(True))
    start = np.random.default_rng(0).normal(size=(5, *shape)).astype(np.float32)

    def swept(backend):
        target = Target(theory.action, barriers, backend=backend, space=theory.space)
        with jax.enable_x64(True):
            return np.asarray(
                jax.jit(lambda phi: Overrelax().step(jax.random.key(0), phi, None, target, None)[0])(start)
            )

    plain, action = swept(None), theory.host_action()
    assert (plain != start).all()
    np.testing.assert_allclose(action(plain), action(start), rtol=1e-5)
    np.testing.assert_allclose(swept(backend_for_sums()), plain, atol=1e-5)


def assert_keeps_the_distribution(move, backend, theory, landscape, start):
    first_state = move.init(landscape.free, CHAINS)

    def update(k, carry):
        target = Target(
            theory.action, jax.tree.map(jnp.asarray, landscape.barriers), backend=backend, space=theory.space
        )
        turn = Turn(jnp.ones(1, bool), jnp.ones(CHAINS, bool), jnp.zeros(()))
        phi, state, info = move.step(jax.random.fold_in(jax.random.key(0), k), *carry, target, turn)
        return phi, move.adapt(state, phi, info, turn.tuning_rate)

    with jax.enable_x64(True):
        end, state = jax.device_get(jax.jit(lambda *carry: jax.lax.fori_loop(0, 30, update, carry))(start, first_state))
    np.testing.assert_equal(state, first_state)
    start, end = start.reshape(CHAINS, -1), end.reshape(CHAINS, -1)
    across = 1.2 / theory.space.components  # the wells of a vector are nearer, and a move is shared among components
    assert (abs(end - start).max(1) > (across if move.name in ACROSS_BARRIERS else 0.01)).mean() > 0.05
    for f in (lambda p: p.sum(1), lambda p: (p**2).sum(1), lambda p: p.sum(1) ** 2, lambda p: p.prod(1)):
        change = f(end) - f(start)
        assert abs(change.mean()) <= 4 * change.std() / len(change) ** 0.5


def test_every_move_has_a_name_of_its_own():
    assert len({move.name for move in MOVES} - {"flow", InTurn.name}) == len(MOVES)
