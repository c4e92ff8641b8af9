import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lattice_flows.flows.colouring import colour_ranks
from lattice_flows.flows.packing import check_partition, pack
from lattice_flows.flows.plan import plan_tiers
from lattice_flows.flows.stencils import ABSENT
from lattice_flows.theory.lattice import coordinates, shortest

shapes = st.integers(1, 4).flatmap(lambda d: st.tuples(*[st.integers(1, (300, 23, 8, 5)[d - 1])] * d))


def plan(shape, separation=4):
    sizes = dict(width=[4, 8]) if isinstance(separation, int) else dict(width=[[4, 2], 8], far=[[3, 0], 5])
    return [pack(tier) for tier in plan_tiers(shape, neighbours=[6, 12], separation=[separation], **sizes)]


@given(shapes, st.sampled_from([1, 4, 8, [8, 4], [2, 16]]))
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


@pytest.mark.parametrize("shape", [(32, 32), (37, 44), (16, 16, 16), (9, 12, 7)])
def test_sites_that_share_a_network_see_the_same_offsets(shape):
    points = coordinates(shape)
    for tier in plan_tiers(shape, neighbours=[[4, 3]], far=[2], separation=[[8, 4]], width=[2])[:-1]:
        offsets = shortest(points[tier.stencil] - points[tier.sites, None], shape) * (tier.stencil != ABSENT)[..., None]
        np.testing.assert_array_equal(offsets, tier.offsets[tier.network])


@pytest.mark.parametrize(
    ("cells", "colours"), [((8, 8, 8), 16), ((4, 4, 4, 4), 32), ((8, 2, 4), 16), ((6, 8, 8), None)]
)
def test_a_staggered_colouring_keeps_its_separation(cells, colours):
    rank, points = colour_ranks(np.array(cells), 8, staggered=True), coordinates(cells)
    distance2 = (shortest(points[:, None] - points, cells) ** 2).sum(-1)
    assert distance2[(rank[:, None] == rank) & (distance2 > 0)].min() >= 8
    assert colours in (None, rank.max() + 1)


def test_a_pair_gives_a_levels_early_and_late_sites_their_own_sizes():
    tiers = plan_tiers((32, 32), neighbours=[8], far=[[6, 0], 2], separation=[8, 4], width=[[5, 3], [7, 4], 9])
    found = [(len(tier.sites), tier.width, tier.far, tier.stencil.shape[1]) for tier in tiers[1:-1]]
    assert found == [(48, 9, 2, 10), (64, 7, 2, 10), (128, 4, 2, 10), (128, 5, 6, 14), (128, 3, 0, 8)]


def test_broken_masks_are_refused():
    tiers = plan((8, 8))
    with pytest.raises(ValueError, match="do not partition"):
        check_partition([*tiers, tiers[-1]], 64)
    with pytest.raises(ValueError, match="before it is drawn"):
        check_partition(tiers[::-1], 64)
    assert np.concatenate([tier.sites.ravel() for tier in tiers]).max() == 63
