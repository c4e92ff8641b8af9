"""A user's function of the stored fields."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from lattice_flows.analysis.curves import Curve
from lattice_flows.analysis.rare import Sector
from lattice_flows.analysis.reference import sectors_of_run
from lattice_flows.analysis.source import Source, opened
from lattice_flows.analysis.sums import blocks_of
from lattice_flows.analysis.table import Table, bin_size
from lattice_flows.sampling.results import SITE, SLAB, WINDING
from lattice_flows.storage import Ensemble
from lattice_flows.storage.layout import slabs
from lattice_flows.theory.observables import Columns
from lattice_flows.theory.space import wound

_LIKENESSES = 32  # fields that stand in for each rare sector


def measure(
    ensemble: Source, observable: Callable[[np.ndarray], Any], combine: Callable[..., Any] | None = None
) -> Any:
    """Return the mean of a function of one field, over the stored fields: an `Estimate`, or for an array a `Curve`.

    If the function returns several numbers, `combine` can take their means and return the quantity wanted.
    """
    ensemble = opened(ensemble)
    kept, first = ensemble.kept_shape, ensemble.fields(np.s_[:, 0]).astype(float)
    shape = np.shape(observable(first[ensemble.are_kept(first)][0]))
    names = [str(k) for k in range(math.prod(shape))]

    def values_of(fields: np.ndarray) -> np.ndarray:
        return np.array([np.ravel(observable(field)) for field in fields], float)

    def columns(slab: slice) -> Columns:
        phi = ensemble.fields(np.s_[:, slab]).astype(float)
        present = ensemble.are_kept(phi)
        found = values_of(phi[present])
        if not np.isfinite(found).all():
            raise ValueError("the observable must give one finite number for every field")
        values = np.full((len(names), *present.shape), np.nan)
        values[:, present] = found.T
        return dict(zip(names, values, strict=True))

    with np.errstate(all="ignore"):
        rare = [
            sector._replace(columns=dict(zip(names, values_of(fields).T[:, None], strict=True)))
            for fields, sector in _likenesses(ensemble)
        ]
    size = bin_size(kept, len(names))
    table = Table(map(columns, slabs(kept, size)), size, rare, blocks_of(ensemble), ensemble.thinning)
    if combine:
        return table.estimates(lambda means: combine(*means.values()))
    return Curve.of(list(map(table.estimate, names)), shape) if len(names) > 1 else table.estimate("0")


def _likenesses(ensemble: Ensemble) -> Iterator[tuple[np.ndarray, Sector]]:
    """Yield fields like those of each rare sector, with their shares and stays.

    The audit keeps no fields. But an error needs only a rough one: a stored field with the same part turned over.
    """
    rng, side = np.random.default_rng(0), max(ensemble.shape)
    stored = ensemble.fields(np.s_[:, 0]).astype(float)
    stored = rng.choice(stored[ensemble.are_kept(stored)], _LIKENESSES)
    level = stored.reshape(_LIKENESSES, ensemble.volume, -1)[..., 0].mean(1)
    for kind, sector in sectors_of_run(ensemble).items():
        total = sector.share.sum()
        picked = rng.choice(sector.share.size, _LIKENESSES, p=sector.share[0] / total)
        fields = stored.copy()
        for field, m, goal in zip(fields, level, sector.columns["magnetization"][0, picked], strict=True):
            if kind == SITE:
                field.flat[rng.integers(field.size)] *= -1
            elif kind == SLAB:
                width = np.clip(round(side * abs(1 - abs(goal / m)) / 2), 1, side // 2)
                np.moveaxis(field, np.argmax(field.shape), 0)[(rng.integers(side) + np.arange(width)) % side] *= -1
            elif kind == WINDING:
                field[...] = wound(field, int(np.argmax(ensemble.shape)), turns=rng.choice([-1, 1]))
            else:  # the whole field lies elsewhere
                field.reshape(ensemble.volume, -1)[:, 0] += goal - m
        stay = np.maximum(sector.stay[:, picked] / ensemble.attrs.thin, 1)
        yield fields, Sector({}, np.full((1, _LIKENESSES), total / _LIKENESSES), stay)
