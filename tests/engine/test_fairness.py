import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from simdist.engine.fairness import max_min_rates

LINKS = 6
a_share = st.sampled_from([0.5, 1.0, 2.0]) | st.floats(1e-12, 1e-3)  # ties, and rates of real links
networks = st.lists(st.dictionaries(st.integers(0, LINKS - 1), a_share, min_size=1), min_size=1, max_size=8)
repeatably = settings(derandomize=True, database=None, deadline=None, max_examples=100)


def solve(flows):
    rows = [(flow, link, share) for flow, links in enumerate(flows) for link, share in links.items()]
    return max_min_rates(len(flows), *map(np.array, zip(*rows, strict=True)))


def test_what_a_held_back_flow_leaves_goes_to_the_others():
    # Links of 10 and 2: the two flows on the narrow one get 1 each, which leaves 9 of the wide one.
    assert solve([{0: 1 / 10}, {0: 1 / 10, 1: 1 / 2}, {1: 1 / 2}]) == pytest.approx([9, 1, 1])


def test_flows_get_equal_rates_and_not_equal_parts_of_the_link():
    assert solve([{0: 3 / 8}, {0: 1 / 8}]) == pytest.approx([2, 2])


def test_a_flow_without_links_gets_nothing():
    assert solve([{}, {0: 1 / 4}]).tolist() == [0, 4]


@repeatably
@given(networks)
def test_no_link_is_over_capacity_and_every_flow_is_the_fastest_on_a_full_link(flows):
    shares = np.array([[links.get(link, 0.0) for link in range(LINKS)] for links in flows])
    rates = solve(flows)
    used, fastest = rates @ shares, (rates[:, None] * (shares > 0)).max(axis=0)
    assert used.max() <= 1 + 1e-9
    for rate, links in zip(rates, flows, strict=True):
        assert any(used[link] >= 1 - 1e-9 and rate >= fastest[link] * (1 - 1e-9) for link in links)


@repeatably
@given(networks)
def test_the_numbering_of_flows_and_links_does_not_matter(flows):
    mirrored = [{LINKS - link: share for link, share in links.items()} for links in flows[::-1]]
    assert solve(mirrored)[::-1] == pytest.approx(solve(flows), rel=1e-3)
