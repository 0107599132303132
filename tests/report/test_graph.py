from itertools import combinations

from hypothesis import given, settings
from hypothesis import strategies as st

from stagewatch.report import picture
from stagewatch.report.graph import MOST_IN_A_ROW, MOST_ROWS, merge_waits
from stagewatch.report.model import Party, Wait
from tests.report import samples


def test_ranks_in_the_same_position_share_a_node():
    graph = merge_waits(samples.mismatch())
    assert [(n.ranks, n.row, n.culprit) for n in graph.nodes] == [
        ([0, 1, 3], 1, False),
        ([2], 0, True),
    ]
    assert graph.edges == [(0, 1), (1, 0)]


def test_a_small_cycle_keeps_every_rank():
    waits = [Wait(ranks=[rank], on=[(rank + 1) % 4], call="recv") for rank in range(4)]
    graph = merge_waits(samples.report(waits=waits, culprits=[Party(rank=r) for r in range(4)]))
    assert graph.edges == [(0, 1), (1, 2), (2, 3), (3, 0)]


def test_a_large_pipeline_folds_and_the_culprit_stands_alone():
    graph = merge_waits(samples.pipeline(stages=32, width=128))
    assert len(graph.nodes) <= 8
    assert [node.ranks for node in graph.nodes if node.culprit] == [[3968]]


some_ranks = st.lists(st.integers(0, 30), min_size=1, max_size=4, unique=True)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.tuples(some_ranks, some_ranks), min_size=1, max_size=20), some_ranks)
def test_any_graph_is_drawn_whole_small_and_without_overlap(pairs, culprits):
    waits = [Wait(ranks=ranks, on=on, call="recv") for ranks, on in pairs]
    graph = merge_waits(samples.report(waits=waits, culprits=[Party(rank=r) for r in culprits]))
    node_of = {rank: index for index, node in enumerate(graph.nodes) for rank in node.ranks}
    assert set(graph.edges) == {
        (node_of[a], node_of[b]) for ranks, on in pairs for a in ranks for b in on
    }
    assert all((rank in culprits) == node.culprit for node in graph.nodes for rank in node.ranks)
    assert len(graph.nodes) <= MOST_ROWS * MOST_IN_A_ROW
    for a, b in combinations(picture.draw(graph).boxes, 2):
        assert abs(a.x - b.x) > a.width or abs(a.y - b.y) > picture.HEIGHT
