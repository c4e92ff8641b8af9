"""The driver of a set of chains."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from lattice_flows.sampling.block import SPECTRUM_STRIDE, Layout, State, run_block
from lattice_flows.sampling.hmc import Tuning
from lattice_flows.sampling.parallel import (
    Packed,
    all_devices,
    compile_to_fit,
    device_memory,
    from_named,
    named,
    precise,
    share_out,
    to_host,
)
from lattice_flows.sampling.state import Observables, Target
from lattice_flows.theory import Theory
from lattice_flows.theory.landscape import Landscape
from lattice_flows.theory.lattice import Shape

_CALL_SITES = 2**21  # on one device: about a tenth of a second on a CPU
_CHAINS, _LONG_CHAIN = 32, 3125


class Block(NamedTuple):
    """The draws first ≤ n < stop of all chains, as arrays that begin with (chain, draw), and the state after them.

    Draws of the warm-up have negative numbers, and are left out of `series`.
    """

    first: int
    stop: int
    series: dict[str, np.ndarray]
    state: State


def default_chains(draws: int) -> int:
    """Enough chains to compare with each other, and more to keep many devices busy, but only if they stay long.

    Short chains are not trusted, and a verdict must not depend on the machine.
    """
    busy = jax.device_count() * (8 if jax.default_backend() == "cpu" else 128)
    return max(min(busy, draws // _LONG_CHAIN), min(_CHAINS, draws // 64), 1)


def default_batch(volume: int) -> int:
    """Proposals at a time on one device: what stays near a CPU's cache, or what fills an accelerator."""
    if jax.default_backend() == "cpu":
        return int(np.clip(2**17 // volume, 64, 1024))
    return int(np.clip(device_memory() // (256 * volume), 1, 2**16))


class Sampler:
    """Runs `algorithm`, which is "flow", "hmc" or "mixed", on all devices. Creating it compiles.

    `model` is anything with `sample` and `log_prob`. HMC needs the theory's `landscape`. Every `thin`-th
    field is returned, or none if `thin` is 0.
    """

    def __init__(
        self,
        theory: Theory,
        model: Any,
        *,
        algorithm: str,
        landscape: Landscape | None,
        key: np.ndarray,
        chains: int,
        batch: int,
        thermalization: int,
        thin: int,
        observables: Observables | None = None,
    ) -> None:
        self._key, self._chains, self._thermalization, self._thin = key, chains, thermalization, thin
        mesh = all_devices()
        share = -(-chains // mesh.size)
        target = Target.of(theory, observables, landscape.terrain if landscape else None)
        self._problem = Packed.of((target, None if algorithm == "hmc" else model))
        self._start = _starting_state(target, theory.shape, landscape, key, chains)
        state = self.restore(None)

        def layout(draws: int) -> Layout:
            batches = int(np.clip(_CALL_SITES // (draws * share * theory.volume), 1, max(512 // draws, 1)))
            batches = batches if algorithm == "flow" else min(batches, 16)
            return Layout(algorithm, mesh, chains, draws, batches, math.gcd(thin, draws, SPECTRUM_STRIDE))

        wanted = 2 ** max(batch // share, 1).bit_length() // 2 if algorithm == "flow" else 1
        self._run, draws = compile_to_fit(
            lambda draws: run_block.lower(layout(draws), self._problem, key, state, np.zeros(3, int)),
            wanted,
            "lower sample.chains, or use more devices",
        )
        self._layout = layout(draws)
        self.batch = batch if draws == wanted else draws * share
        """The batch asked for, or the smaller one that fits."""

    def restore(self, arrays: Mapping[str, np.ndarray] | None) -> State:
        """Return the state that `export` gave, on any number of devices, or that of chains that have yet to start."""
        return share_out(self._start if arrays is None else from_named(self._start, arrays))

    def export(self, state: State) -> dict[str, np.ndarray]:
        """Return the state as named arrays."""
        return {name: leaf[: self._chains] for name, leaf in named(to_host(state)).items()}

    def tuning(self, state: State) -> Tuning:
        """Return the chains' HMC tuning as NumPy arrays."""
        return jax.tree.map(lambda leaf: leaf[: self._chains], to_host(state.tuning))

    def blocks(self, state: State, first: int, stop: int) -> Iterator[Block]:
        """Make the draws first ≤ n < stop. A new run begins at −thermalization."""
        draws, waiting = self._layout.draws, None
        while first < stop:
            end = min((first // draws + self._layout.batches) * draws, stop if first >= 0 else 0)
            with precise():
                state, series = self._run(self._problem, self._key, state, np.array([first, end, self._thermalization]))
            if waiting:  # the devices work on the next block meanwhile
                yield self._fetch(waiting)
            waiting, first = Block(first, end, series, state), end
        if waiting:
            yield self._fetch(waiting)

    def _fetch(self, block: Block) -> Block:
        base, stride = block.first - block.first % self._layout.draws, self._layout.stride
        numbers = np.arange(max(block.first, 0), block.stop)
        series = to_host({name: value for name, value in block.series.items() if self._thin or name != "fields/phi"})
        for name, value in series.items():
            rows = (numbers[numbers % self._thin == 0] - base) // stride if name == "fields/phi" else numbers - base
            series[name] = value[rows, : self._chains].swapaxes(0, 1)
        if block.stop == 0 and not np.isfinite(to_host(block.state.chains.values["action_density"])).all():
            raise FloatingPointError(
                "a chain found no field of finite weight while it thermalized; check the action, or train anew"
            )
        return block._replace(series=series)


def _starting_state(target: Target, lattice: Shape, landscape: Landscape | None, key: np.ndarray, chains: int) -> State:
    """Chains of no weight, which accept the first finite proposal; for HMC they hold fields from every well."""
    shape = (chains, *lattice)
    phi: Any = landscape.starting_fields(np.random.default_rng(key), chains) if landscape else np.zeros(shape)
    with precise():
        like = jax.eval_shape(target.chains, phi.astype(np.float32))
    blank = jax.tree.map(lambda leaf: np.full(leaf.shape, np.inf), like)
    sums: dict[str, Any] = {
        "slice_power": np.zeros(like.values["slice_power"].shape),
        "mode_power": np.zeros((*shape[:-1], shape[-1] // 2 + 1)),
        "mode_count": np.zeros(chains, int),
    }
    start = blank._replace(phi=phi.astype(np.float32), log_weight=-blank.log_weight)
    return State(start, Tuning.guess(landscape.free, chains) if landscape else None, sums)
