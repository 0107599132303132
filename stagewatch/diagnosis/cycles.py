"""The heart of a knot. A rank that broke the job's order lies on every cycle, so the shortest
cycles say the most; the knot's other ranks only pass the wait on."""

from collections import deque

from .graph import Block, Node, WaitGraph
from .job import Rank

Cycle = list[tuple[Rank, Block]]
# Each search takes time in proportion to the knot.
LARGEST_FULL_SEARCH = 64
MOST_SEARCHES = 8


def shortest_cycles(graph: WaitGraph, knot: set[Node], ranks: list[Rank]) -> list[Cycle]:
    starts = ranks
    if len(ranks) > LARGEST_FULL_SEARCH:
        starts = [rank for rank, _ in _cycle_through(graph, knot, ranks[0])][-MOST_SEARCHES:]
    cycles = list(filter(None, (_cycle_through(graph, knot, start) for start in starts)))
    shortest = min(map(len, cycles), default=0)
    # What remains is a rank that waits for itself.
    alone = [(ranks[0], graph.blocks_of[ranks[0]][0])]
    return [cycle for cycle in cycles if len(cycle) == shortest] or [alone]


def _cycle_through(graph: WaitGraph, knot: set[Node], start: Rank) -> Cycle:
    reached_by: dict[Rank, tuple[Rank, Block]] = {}
    crossed: set[Block] = set()
    frontier = deque([start])
    while frontier and start not in reached_by:
        rank = frontier.popleft()
        for block in graph.blocks_of[rank]:
            if block not in knot or block in crossed:
                continue
            # A wait for any source lists the waiter too, so another must be able to cross it.
            if rank is not start:
                crossed.add(block)
            for needed in (*block.on, *block.queued):
                if needed in knot and needed not in reached_by and needed is not rank:
                    reached_by[needed] = rank, block
                    frontier.append(needed)
    cycle = [reached_by[start]] if start in reached_by else []
    while cycle and cycle[-1][0] is not start:
        cycle.append(reached_by[cycle[-1][0]])
    return cycle[::-1]
