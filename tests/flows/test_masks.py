import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lattice_flows.flows.masks import ABSENT
from lattice_flows.flows.packing import check_partition, pack
from lattice_flows.flows.plan import plan_tiers
from lattice_flows.theory.lattice import coordinates, shortest

shapes = st.integers(1, 4).flatmap(lambda d: st.tuples(*[st.integers(1, (300, 23, 8, 5)[d - 1])] * d))


def plan(shape, separation=4):
    return [pack(tier) for tier in plan_tiers(shape, neighbours=[6, 12], separation=[separation], width=[4, 8])]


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
def test_any_shape_takes_little_padding_and_rounds_that_grow_slower_than_the_volume(shape):
    larger = tuple(2 * side - side % 2 for side in shape)
    small, large = plan(shape), plan(larger)
    assert sum(tier.sites.size for tier in small) < 1.6 * math.prod(shape)
    rounds = [sum(len(tier.sites) for tier in tiers) for tiers in (small, large)]
    assert rounds[1] / rounds[0] < math.prod(larger) / math.prod(shape)


@given(shapes)
def test_a_stencil_holds_the_nearest_sites_of_earlier_steps(shape):
    points, earlier = coordinates(shape), np.empty(0, int)
    for tier in plan_tiers(shape, neighbours=[4], separation=[4], width=[2]):
        for step in range(tier.step.max() + 1 if tier.width else 0):
            for site, stencil in zip(tier.sites[tier.step == step], tier.stencil[tier.step == step], strict=True):
                distance2 = (shortest(points - points[site], shape) ** 2).sum(1)
                nearest = np.sort(distance2[earlier])[: len(stencil)]
                np.testing.assert_array_equal(distance2[stencil[stencil != ABSENT]], nearest)
            earlier = np.append(earlier, tier.sites[tier.step == step])


def test_broken_masks_are_refused():
    tiers = plan((8, 8))
    with pytest.raises(ValueError, match="do not partition"):
        check_partition([*tiers, tiers[-1]], 64)
    with pytest.raises(ValueError, match="before it is drawn"):
        check_partition(tiers[::-1], 64)
    assert np.concatenate([tier.sites.ravel() for tier in tiers]).max() == 63
