"""The lightest set of nodes that separates sinks from sources in a directed acyclic graph."""

import collections
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import TypeVar

N = TypeVar("N", bound=Hashable)

UNCUTTABLE = 1 << 60


def lightest_cut(
    sinks: Iterable[N], inputs: Mapping[N, Sequence[N]], weights: Mapping[N, int]
) -> list[N]:
    """Nodes of least total weight, one of which lies on every path from a source to a sink.

    A source is a node without an entry in `inputs`. Among equal cuts, the one nearest the sinks.
    """
    # Each node is an edge from its sink side (False) to its source side (True).
    spare: dict[tuple[N, bool], dict[tuple[N, bool], int]] = collections.defaultdict(dict)
    for node, weight in weights.items():
        spare[node, False][node, True] = weight
        for operand in inputs.get(node, ()):
            spare[node, True][operand, False] = 4 * UNCUTTABLE

    def search(start: tuple[N, bool], parents: dict) -> tuple[N, bool] | None:
        queue = collections.deque([start])
        while queue:
            side = queue.popleft()
            if side[1] and side[0] not in inputs:
                return side
            for neighbour, capacity in spare[side].items():
                if capacity and neighbour not in parents and neighbour not in enclosed:
                    parents[neighbour] = side
                    queue.append(neighbour)
        return None

    # A region with no way out stays so, whatever flows later.
    enclosed: set[tuple[N, bool]] = set()
    for start in ((sink, False) for sink in sinks):
        while start not in enclosed:
            parents: dict = {start: None}
            side = search(start, parents)
            if side is None:
                enclosed.update(parents)
                break
            path = []
            while parents[side] is not None:
                path.append((parents[side], side))
                side = parents[side]
            flow = min(spare[a][b] for a, b in path)
            for a, b in path:
                spare[a][b] -= flow
                spare[b][a] = spare[b].get(a, 0) + flow
    return [n for n in weights if (n, False) in enclosed and (n, True) not in enclosed]
