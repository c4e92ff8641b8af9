"""Measuring imported fields a slab at a time, so that their file holds all that a run's does."""

import math
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from lattice_flows.analysis.blocks import power_of_two
from lattice_flows.analysis.curves import MAX_BLOCKS
from lattice_flows.analysis.result import Analysis
from lattice_flows.analysis.table import Table, bin_size
from lattice_flows.config.settings import Settings, validated
from lattice_flows.device.mesh import precise
from lattice_flows.records import by_path
from lattice_flows.sampling.algorithms import IMPORTED, bins_in_a_chain
from lattice_flows.sampling.audit import run_audit
from lattice_flows.sampling.recording import Instruments, OwnObservables, Sums
from lattice_flows.sampling.results import Draws
from lattice_flows.storage import hdf5
from lattice_flows.storage.attributes import EnsembleAttributes
from lattice_flows.storage.joining import label_axes
from lattice_flows.storage.layout import AUDIT, IDENTITIES, LAST_FIELDS, LENGTHS, SUMMED_DRAWS, SUMS, series_by_path
from lattice_flows.theory import Theory
from lattice_flows.theory.identities import identities
from lattice_flows.theory.landscape import explore
from lattice_flows.theory.observables import Columns, Observables
from lattice_flows.workflow.finish import write_ensemble
from lattice_flows.workflow.job import Interrupted, Job
from lattice_flows.workflow.layouts import ForeignFields
from lattice_flows.workflow.model import described

_SITES_IN_A_SLAB = 2**19


def write_imported(out: Path, fields: ForeignFields, theory: Theory, own: OwnObservables, job: Job) -> Analysis:
    """Measure the fields, audit the theory with reference chains, and write the ensemble with its analysis."""
    (chains, draws), seed, begun = fields.size, fields.seed, time.monotonic()
    settings = validated(Settings, {"seed": seed, "sample": {"draws": chains * draws, "thin": 1}})
    attrs = EnsembleAttributes(
        **described(theory, settings, 0.0, own),
        algorithm=IMPORTED.name,
        model="",
        seeds=[seed],
        thin=1,
        next_draw=draws,
    )
    instruments = Instruments.of(theory, Observables(theory).measured, own)

    def fill(file: Any) -> None:
        _Copy(file, fields, instruments, job).run()
        job.say("auditing with reference chains")
        audit = run_audit(theory, None, instruments, explore(theory), seed, {}, lambda _: _stop_if_told(job))
        hdf5.write_arrays(file, by_path(audit, AUDIT))

    return write_ensemble(out, attrs, fill, seconds=lambda: time.monotonic() - begun, overwrite=False)


def _stop_if_told(job: Job) -> None:
    if job.expired:
        raise Interrupted("stopped before the import was written")


class _Copy:
    """Writes the series and the sums. With few chains, the sums are of several stretches of each."""

    def __init__(self, file: Any, fields: ForeignFields, instruments: Instruments, job: Job) -> None:
        self._file, self._fields, self._instruments, self._job = file, fields, instruments, job
        chains, self._draws = fields.size
        self._stretch = power_of_two(self._draws / max(MAX_BLOCKS // chains, 1))
        fitting = power_of_two(_SITES_IN_A_SLAB / (chains * math.prod(fields.field_shape)))
        self._slab = min(max(fitting, bin_size(fields.size)), self._stretch)
        self._arrays: dict[str, Any] = {}
        self._of_stretches: list[Any] = []
        modes, bins = max(instruments.space.shape) // 2 + 1, bins_in_a_chain(chains)
        self._bin_draws, self._slice_totals = power_of_two(self._draws / bins), np.full((chains, bins, modes), np.nan)
        self._total = np.zeros((chains, 1, modes))
        self._last = np.full((chains, 1, *fields.field_shape), np.nan, np.float32)

    def run(self) -> None:
        table = Table(self._identities(), bin_size(self._fields.size))
        found = {name: table.estimate(name) for name in table.names}
        chains, lengths = len(self._last), np.diff([*range(0, self._draws, self._stretch), self._draws])
        slices, modes, snapshots = jax.tree.map(
            lambda *sums: np.stack(sums, 1).reshape(-1, *sums[0].shape[1:]), *self._of_stretches
        )
        counts = np.tile(lengths, chains)
        arrays = {
            SUMS: Sums(slices, modes, counts, snapshots, self._slice_totals, np.full(chains, self._bin_draws)),
            SUMMED_DRAWS: counts,
            LAST_FIELDS: self._last[:, 0],
            LENGTHS: np.full(chains, self._draws),
            IDENTITIES: {name: np.array([[e.mean, e.error]]) for name, e in found.items()},
        }
        hdf5.write_arrays(self._file, by_path(arrays))
        label_axes(self._file)

    def _identities(self) -> Iterator[Columns]:
        """Yield those of each slab, once the rest of it is written."""
        measure = jax.jit(self._measured)
        with self._job.meter("measuring") as show:
            for first in range(0, self._draws, self._slab):
                phi = self._fields.read(first, min(first + self._slab, self._draws))
                count = phi.shape[1]
                with precise():  # the last slab is filled up, so that one compilation serves all
                    padded = phi.take(np.arange(self._slab), axis=1, mode="clip")
                    of_draws, sums = jax.device_get(measure(padded, np.arange(self._slab) < count))
                (observables, power), tests = jax.tree.map(lambda array, count=count: array[:, :count], of_draws)
                self._write(first, phi, observables)
                self._add(first, power, sums)
                show((first + count) * len(phi), self._draws * len(phi), "")
                _stop_if_told(self._job)
                yield tests

    def _measured(self, phi: jax.Array, counted: jax.Array) -> Any:
        """Return what is found on each draw, as (chain, draw), and each chain's sums over the counted ones."""
        batch, instruments = phi.reshape(-1, *phi.shape[2:]), self._instruments
        measurement = instruments.read(batch)
        tests = identities(instruments.action, instruments.space, batch.astype(float))
        found = (measurement, tests), (measurement.slice_power, *instruments.snapshot(batch))
        of_draws, terms = jax.tree.map(lambda array: array.reshape(*phi.shape[:2], *array.shape[1:]), found)
        return of_draws, jax.tree.map(lambda array: jax.numpy.tensordot(counted.astype(float), array, (0, 1)), terms)

    def _write(self, first: int, phi: np.ndarray, observables: dict[str, np.ndarray]) -> None:
        before = np.concatenate([self._last, phi[:, :-1]], 1)
        has_moved, self._last = (phi != before).reshape(*phi.shape[:2], -1).any(2), phi[:, -1:]
        draws = Draws(observables, {}, np.full(has_moved.shape, np.nan), has_moved, phi=phi)
        for path, series in series_by_path(draws).items():
            if path not in self._arrays:
                self._arrays[path] = hdf5.create_array(
                    self._file, path, self._fields.size + series.shape[2:], series.dtype
                )
            self._arrays[path][:, first : first + phi.shape[1]] = series

    def _add(self, first: int, power: np.ndarray, sums: Any) -> None:
        if first % self._stretch:
            sums = jax.tree.map(np.add, self._of_stretches.pop(), sums)
        self._of_stretches.append(sums)
        running, bins = self._total + power.cumsum(1), (first + np.arange(power.shape[1])) // self._bin_draws
        ends = np.flatnonzero(np.diff(bins, append=-1))
        self._slice_totals[:, bins[ends]], self._total = running[:, ends], running[:, -1:]
