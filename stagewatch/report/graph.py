"""The wait-for graph, with ranks in the same position merged until it is small enough to read."""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from itertools import product

from .model import Report
from .outline import without_peers

MOST_ROWS = 6
MOST_IN_A_ROW = 4


@dataclass(frozen=True)
class Node:
    ranks: list[int]
    row: int
    """0 for those that the others wait for; each further row waits for the one before."""
    culprit: bool
    doing: str
    stages: list[int]


@dataclass(frozen=True)
class Graph:
    nodes: list[Node]
    edges: list[tuple[int, int]]
    """Indexes of nodes: the first waits for the second."""


def merge_waits(report: Report) -> Graph:
    """Linear in the report's size: a wait of many ranks for many is never multiplied out."""
    positions = _Positions(report)
    groups: list[list[int]] = []
    for key in (positions.exact, positions.by_call, positions.by_row):
        groups = _partition(positions.ranks, key)
        widths = Counter(positions.row(group[0]) for group in groups)
        if max(widths.values(), default=0) <= MOST_IN_A_ROW:
            break
    node_of = {rank: index for index, group in enumerate(groups) for rank in group}
    edges: set[tuple[int, int]] = set()
    for wait in report.waits:
        edges.update(product({node_of[r] for r in wait.ranks}, {node_of[r] for r in wait.on}))
    return Graph([positions.node(group) for group in groups], sorted(edges))


class _Positions:
    """Ever coarser answers to where a rank stands in the graph."""

    def __init__(self, report: Report) -> None:
        self._waits = report.waits
        self._waiting_in = _waits_by_rank(wait.ranks for wait in report.waits)
        self._awaited_in = _waits_by_rank(wait.on for wait in report.waits)
        self._parties = {party.rank: party for party in (*report.victims, *report.culprits)}
        self._culprits = {party.rank for party in report.culprits}
        self.ranks = sorted(self._waiting_in.keys() | self._awaited_in.keys())
        self._depths = self._measure_depths()
        self._deepest = max(self._depths.values(), default=0)

    def row(self, rank: int) -> int:
        """The middle of a long chain, such as a pipeline's stages, shares one row."""
        depth = self._depths[rank]
        return min(depth, MOST_ROWS - (1 if depth == self._deepest else 2))

    def exact(self, rank: int) -> Hashable:
        waits = tuple(self._waiting_in.get(rank, ()))
        return self.by_row(rank), waits, tuple(self._awaited_in.get(rank, ()))

    def by_call(self, rank: int) -> Hashable:
        return self.by_row(rank), without_peers(self._doing(rank))

    def by_row(self, rank: int) -> Hashable:
        return self.row(rank), rank in self._culprits

    def node(self, ranks: list[int]) -> Node:
        doings = {self._doing(rank) for rank in ranks}
        if len(doings) > 1:
            doings = {without_peers(doing) for doing in doings}
        stages = {self._parties[rank].stage for rank in ranks if rank in self._parties}
        return Node(
            ranks=ranks,
            row=self.row(ranks[0]),
            culprit=ranks[0] in self._culprits,
            doing=doings.pop() if len(doings) == 1 else "various calls",
            stages=sorted(stage for stage in stages if stage is not None),
        )

    def _doing(self, rank: int) -> str:
        if rank in self._waiting_in:
            return self._waits[self._waiting_in[rank][0]].call
        party = self._parties.get(rank)
        return (party and party.doing) or "waits for no rank"

    def _measure_depths(self) -> dict[int, int]:
        """Distances from the culprits and sinks, or from the first rank of a cycle with neither."""
        roots = [r for r in self.ranks if r in self._culprits or r not in self._waiting_in]
        depths: dict[int, int] = {}
        unseen = {index: wait.ranks for index, wait in enumerate(self._waits)}
        for seeds in (roots, *([rank] for rank in self.ranks)):
            queue = deque(rank for rank in seeds if rank not in depths)
            depths.update(dict.fromkeys(queue, 0))
            while queue:
                awaited = queue.popleft()
                for index in self._awaited_in.get(awaited, ()):
                    reached = [rank for rank in unseen.pop(index, ()) if rank not in depths]
                    depths.update(dict.fromkeys(reached, depths[awaited] + 1))
                    queue.extend(reached)
        return depths


def _waits_by_rank(sides: Iterable[list[int]]) -> dict[int, list[int]]:
    indexes = defaultdict(list)
    for index, ranks in enumerate(sides):
        for rank in ranks:
            indexes[rank].append(index)
    return dict(indexes)


def _partition(ranks: list[int], key: Callable[[int], Hashable]) -> list[list[int]]:
    groups = defaultdict(list)
    for rank in ranks:
        groups[key(rank)].append(rank)
    return list(groups.values())
