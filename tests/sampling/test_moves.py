"""Every reference move, alone, on fields drawn exactly from the target."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lattice_flows as lf
from lattice_flows.kernels.choice import backend_for_sums
from lattice_flows.sampling.moves.base import InTurn, Target, Turn
from lattice_flows.sampling.moves.reference import REFERENCE_MOVES
from lattice_flows.theory.landscape import explore

MOVES = [member for move in REFERENCE_MOVES for member in (move.moves if isinstance(move, InTurn) else [move])]
ACROSS_BARRIERS = ("sites", "clusters", "jump", "sign")
CHAINS = 20_000


def action(phi):
    """Three tilted wells. The last terms are ones that links and a potential cannot fit."""
    wells = 0.6 * phi**2 * (phi**2 - 4) ** 2 - 0.3 * phi
    return jnp.sum(0.3 * (jnp.roll(phi, 1) - phi) ** 2 + wells) + 0.05 * jnp.prod(phi) ** 2 - 0.2 * jnp.prod(phi)


@pytest.fixture(scope="module")
def exact():
    """On three sites, the density can be drawn from a grid."""
    theory, rng = lf.CustomAction((3,), action, "three wells"), np.random.default_rng(0)
    x, step = np.linspace(-2.7, 2.7, 217, retstep=True)
    grid = np.stack(np.meshgrid(x, x, x), -1).reshape(-1, 3)
    density = np.exp(-theory.host_action()(grid))
    fields = rng.choice(grid, CHAINS, p=density / density.sum()) + step * rng.uniform(-0.5, 0.5, (CHAINS, 3))
    return theory, explore(theory), fields


@pytest.mark.parametrize("backend", [None, backend_for_sums()], ids=["plain", "fused"])
@pytest.mark.parametrize("move", MOVES, ids=lambda move: move.name)
def test_a_move_keeps_the_distribution_and_its_state_unless_it_adapts(move, backend, exact):
    theory, landscape, start = exact
    first_state = move.init(landscape.free, CHAINS)

    def update(k, carry):
        target = Target(theory.action, jax.tree.map(jnp.asarray, landscape.barriers), backend=backend)
        turn = Turn(jnp.ones(1, bool), jnp.ones(CHAINS, bool), jnp.zeros(()))
        phi, state, info = move.step(jax.random.fold_in(jax.random.key(0), k), *carry, target, turn)
        return phi, move.adapt(state, phi, info, turn.tuning_rate)

    with jax.enable_x64(True):
        end, state = jax.device_get(jax.jit(lambda *carry: jax.lax.fori_loop(0, 30, update, carry))(start, first_state))
    np.testing.assert_equal(state, first_state)
    assert (abs(end - start).max(1) > (1.2 if move.name in ACROSS_BARRIERS else 0.01)).mean() > 0.05
    for f in (lambda p: p.sum(1), lambda p: (p**2).sum(1), lambda p: p.sum(1) ** 2, lambda p: p.prod(1)):
        change = f(end) - f(start)
        assert abs(change.mean()) <= 4 * change.std() / len(change) ** 0.5


def test_every_move_has_a_name_of_its_own():
    assert len({move.name for move in MOVES} - {"flow", InTurn.name}) == len(MOVES)
