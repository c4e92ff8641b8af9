"""The driver of a set of chains."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from lattice_flows.device.compiling import compile_to_fit
from lattice_flows.device.mesh import all_devices, own_chains, own_rows, per_device, precise, share_out, to_host
from lattice_flows.device.sizes import SITES_IN_A_CALL
from lattice_flows.device.trees import Packed, from_named, named
from lattice_flows.flows.base import accelerated
from lattice_flows.sampling.algorithms import Algorithm
from lattice_flows.sampling.block import ChainState, Program, run_block, schedule
from lattice_flows.sampling.moves.base import Target
from lattice_flows.sampling.recording import Instruments, Sums
from lattice_flows.sampling.results import Draws
from lattice_flows.theory import Theory
from lattice_flows.theory.landscape import Landscape

# The most draws of each chain in one call, so that a run can soon stop. The reference moves take far longer.
_FLOW_DRAWS_IN_A_CALL, _OTHER_DRAWS_IN_A_CALL = 512, 16


class Block(NamedTuple):
    """The draws first ≤ n < stop, and the state of all chains after them.

    Draws of the warm-up have negative numbers, and are left out of `draws`.
    """

    first: int
    stop: int
    draws: Draws
    state: ChainState


class Sampler:
    """Runs an algorithm on all devices. Creating it compiles.

    `flow` is anything with `sample` and `log_prob`. The reference moves need the theory's `landscape`. Every `thin`-th
    field is returned, or none if `thin` is 0.
    """

    def __init__(
        self,
        theory: Theory,
        algorithm: Algorithm,
        instruments: Instruments,
        *,
        flow: Any,
        landscape: Landscape | None,
        key: np.ndarray,
        chains: int,
        batch: int,
        thermalization: int,
        thin: int,
    ) -> None:
        self._key, self._chains, self._thermalization, self._thin = key, chains, thermalization, thin
        flow = accelerated(flow) if algorithm.uses_flow else None
        barriers = landscape.barriers if landscape else None
        target = Target(theory.action_pytree(), barriers, flow, instruments.backend, theory.space)
        self._problem = Packed.of((target, instruments))
        self._start = _starting_state(theory, algorithm, instruments, landscape, np.random.default_rng(key), chains)
        state, share = self.start(), per_device(chains)

        def program(draws: int) -> Program:
            most = _OTHER_DRAWS_IN_A_CALL if algorithm.uses_reference_moves else _FLOW_DRAWS_IN_A_CALL
            sweeps = max(min(SITES_IN_A_CALL // (share * theory.size), most) // draws, 1)
            return Program(algorithm, all_devices(), chains, draws, sweeps, thin and math.gcd(thin, draws))

        def lower(draws: int) -> jax.stages.Lowered:
            return run_block.lower(program(draws), self._problem, key, state, np.zeros(3, int))

        wanted = 1 if algorithm.uses_reference_moves else 2 ** math.floor(math.log2(max(batch // share, 1)))
        self._run, draws = compile_to_fit(lower, wanted, "lower sample.chains, or use more devices")
        self._program = program(draws)
        self.batch = batch if draws == wanted else draws * share
        """The batch asked for, or the smaller one that fits."""

    def start(self) -> ChainState:
        """Return the state of chains that have yet to make a draw."""
        return share_out(self._start)

    def restore(self, arrays: Mapping[str, np.ndarray]) -> ChainState:
        """Return the state that `export` gave, on any number of devices. What is new since starts afresh."""
        noted = {"slice_totals": self._start.sums.slice_totals, "bin_draws": self._start.sums.bin_draws}
        return share_out(from_named(self._start, named({"moves": self._start.moves, "sums": noted}) | dict(arrays)))

    def export(self, state: ChainState) -> dict[str, np.ndarray]:
        """Return the state as named arrays."""
        return named(self.on_host(state))

    def on_host(self, part_of_state: Any) -> Any:
        """Return a state, or any part of one, in NumPy arrays."""
        return jax.tree.map(lambda array: array[: self._chains], to_host(part_of_state))

    def blocks(self, state: ChainState, first: int, stop: int, *, gathered: bool = True) -> Iterator[Block]:
        """Make the draws first ≤ n < stop. A new run begins at −thermalization.

        Unless they are `gathered`, each process gets only the draws of its own chains.
        """
        in_sweep, waiting = self._program.draws, None
        while first < stop:
            end_of_call = (first // in_sweep + self._program.sweeps) * in_sweep
            end = min(end_of_call, stop if first >= 0 else 0)
            with precise():
                state, draws = self._run(self._problem, self._key, state, np.array([first, end, self._thermalization]))
            if waiting:  # the devices work on the next block meanwhile
                yield self._fetch(waiting, gathered)
            waiting, first = Block(first, end, draws, state), end
        if waiting:
            yield self._fetch(waiting, gathered)

    def _fetch(self, block: Block, gathered: bool) -> Block:
        """Bring a call's series to the host, as (chain, draw), and keep the draws that were asked for."""
        block.state.phi.block_until_ready()  # or a warm-up, which fetches nothing, would run ahead of its report
        if block.stop == 0 and not np.isfinite(to_host(block.state.last.observables["action_density"])).all():
            raise FloatingPointError(
                "a chain found no field of finite weight while it thermalized; check the action, or train anew"
            )
        first, first_returned = max(block.first, 0), block.first - block.first % self._program.draws
        chains = self._chains if gathered else len(own_chains(self._chains))

        def columns(series: Any, wanted: int, spacing: int = 1, stride: int = 1) -> Any:
            """Take every `spacing`-th draw from the `wanted` one on, out of series that hold every `stride`-th."""
            start, stop = (math.ceil((number - first_returned) / stride) for number in (wanted, block.stop))
            if start >= stop:  # then nothing need leave the devices
                return jax.tree.map(lambda array: np.empty((chains, 0, *array.shape[2:]), array.dtype), series)
            fetched = to_host(series) if gathered else jax.tree.map(own_rows, jax.copy_to_host_async(series))
            return jax.tree.map(lambda array: array[:chains, start : stop : spacing // stride], fetched)

        draws = columns(block.draws._replace(phi=None), first)
        if self._thin:
            kept = columns(block.draws.phi, first + -first % self._thin, self._thin, self._program.stride)
            draws = draws._replace(phi=np.ascontiguousarray(kept))  # a view would keep the others in memory
        return block._replace(draws=draws)


def _starting_state(
    theory: Theory,
    algorithm: Algorithm,
    instruments: Instruments,
    landscape: Landscape | None,
    rng: np.random.Generator,
    chains: int,
) -> ChainState:
    """The reference moves start from every well. The flow alone starts from fields of no weight."""
    phi: Any = landscape.starting_fields(rng, chains) if landscape else np.zeros((chains, *theory.field_shape))
    phi = phi.astype(np.float32)
    with precise():
        like = jax.eval_shape(instruments._replace(backend=None).read, phi)
        sums = Sums.zeros(instruments, phi)
    unmeasured = jax.tree.map(lambda array: np.full(array.shape, np.inf), like)
    moves = {move.name: move.init(landscape.free if landscape else None, chains) for move in schedule(algorithm)}
    return ChainState(phi, moves, unmeasured, sums)
