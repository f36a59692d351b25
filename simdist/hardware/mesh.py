"""GPUs that NVLink joins in pairs, by bridges or in a mesh. A switched machine never loads this module."""

import itertools
from collections.abc import Iterable, Sequence

import networkx as nx

Hop = tuple[int, int]  # from one GPU to another


class Mesh:
    def __init__(self, pairs: Iterable[tuple[int, int, float]]) -> None:
        """Takes each pair of GPUs with the rate between them."""
        self._graph: nx.DiGraph[int] = nx.DiGraph()
        for one, other, bytes_per_s in pairs:
            self._graph.add_edges_from([(one, other), (other, one)], bytes_per_s=bytes_per_s)
        self._island = {gpu: part for part in nx.weakly_connected_components(self._graph) for gpu in part}

    def joins(self, source: int, target: int) -> bool:
        return target in self._island.get(source, ())

    def bytes_per_s(self, hop: Hop) -> float:
        return float(self._graph.edges[hop]["bytes_per_s"])

    def route(self, source: int, target: int) -> list[Hop]:
        """By the fewest hops, then the widest links, then the longest stride first, to spread the load."""

        def merit(hops: list[Hop]) -> tuple[list[float], list[int]]:
            return sorted(map(self.bytes_per_s, hops)), [abs(one - other) for one, other in hops]

        paths = sorted(nx.all_shortest_paths(self._graph, source, target))
        return max((list(itertools.pairwise(path)) for path in paths), key=merit)

    def rings(self, gpus: Sequence[int]) -> tuple[list[Hop], float] | None:
        """The hops that rings among `gpus` share, and their joint rate; None if no ring can be closed."""
        inside = set(gpus)
        hops = [hop for hop in self._graph.edges if inside.issuperset(hop)]
        among = nx.from_edgelist(hops)
        if len(among) < len(gpus) or not nx.is_biconnected(among):
            return None
        return hops, min(sum(self.bytes_per_s((gpu, peer)) for peer in among[gpu]) for gpu in among)
