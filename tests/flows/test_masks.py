import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lattice_flows.flows.masks import ABSENT
from lattice_flows.flows.multiscale import plan_tiers
from lattice_flows.flows.tiers import check_partition

shapes = st.integers(1, 4).flatmap(lambda d: st.tuples(*[st.integers(1, (300, 23, 8, 5)[d - 1])] * d))


def plan(shape, separation=4):
    return plan_tiers(shape, neighbours=[6, 12], separation=[separation], width=[4, 8])[0]


@given(shapes, st.sampled_from([1, 4, 8]))
def test_every_site_is_drawn_once_and_after_all_that_it_sees(shape, separation):
    drawn = set()
    for tier in plan(shape, separation):
        for sites, stencil in zip(tier.sites, tier.stencil, strict=True):
            new = sites[sites != ABSENT].tolist()
            assert set(stencil[stencil != ABSENT].tolist()) <= drawn
            assert len(drawn | set(new)) == len(drawn) + len(new)
            drawn |= set(new)
    assert drawn == set(range(math.prod(shape)))


@pytest.mark.parametrize("shape", [(64, 64), (63, 65), (97, 41), (15, 16, 17), (4099,)])
def test_work_grows_as_the_volume_on_any_shape(shape):
    tiers = plan(shape)
    assert sum(tier.sites.size for tier in tiers) < 1.6 * math.prod(shape)
    assert sum(len(tier.sites) for tier in tiers) < math.prod(shape) / 10


def test_broken_masks_are_refused():
    tiers = plan((8, 8))
    with pytest.raises(ValueError, match="do not partition"):
        check_partition([*tiers, tiers[-1]], 64)
    with pytest.raises(ValueError, match="before it is drawn"):
        check_partition(tiers[::-1], 64)
    assert np.concatenate([tier.sites.ravel() for tier in tiers]).max() == 63
