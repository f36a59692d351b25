"""Max-min fair sharing. It sees only flows and links."""

import numpy as np

from simdist.engine.ops import Floats, Ints

_TIE = 1 - 1e-12


def max_min_rates(flows: int, flow: Ints, link: Ints, share: Floats) -> Floats:
    """The fair rate of each flow, where `flow[i]` at rate r fills `r * share[i]` of `link[i]`.

    No flow can then go faster without slowing one that is no faster. A flow with no entry gets 0.
    """
    rates = np.zeros(flows)
    links = int(link.max(initial=-1)) + 1
    room = np.ones(links)
    while len(flow):
        level = room[link] / np.bincount(link, share, links)[link]
        bound = np.full(flows, np.inf)
        np.minimum.at(bound, flow, level)
        # A link's level is final if none of its flows is held lower elsewhere. Fix all such links at once.
        may_rise = np.zeros(links, bool)
        may_rise[link[bound[flow] < level * _TIE]] = True
        fixed = flow[~may_rise[link]]
        rates[fixed] = bound[fixed]
        taken = rates[flow]
        room -= np.bincount(link, share * taken, links)
        still_open = taken == 0
        flow, link, share = flow[still_open], link[still_open], share[still_open]
    return rates
