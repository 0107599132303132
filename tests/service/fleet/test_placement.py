from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stagewatch.service.fleet.placement import Demand, Node, schedule


def node(name, free, slots=8, **more):
    return Node(name, name, slots, free, **more)


@pytest.mark.parametrize(
    ("demand", "fleet", "workers"),
    [
        (Demand("r", 4), [node("a", 8), node("b", 4)], ["b"]),
        (Demand("r", 4, home_worker="a"), [node("b", 4), node("a", 8)], ["a"]),
        (Demand("r", 16), [node("a", 8), node("b", 8), node("c", 8)], ["a", "b"]),
        (Demand("r", 12, 4), [node("a", 8), node("b", 8), node("c", 8)], ["a", "b", "c"]),
        (Demand("r", 8, 8), [node("a", 4), node("b", 4)], None),
        (Demand("r", 4, 2, nodes=2), [node("a", 8)], None),
        (Demand("r", 16), [node("a", 8), node("b", 8, gpu=True)], None),
        (Demand("r", 2), [node("cpu", 8), node("gpu", 0, gpu=True)], None),
        (Demand("r", 8), [node("cpu", 8), node("gpu", 1, 1, gpu=True)], ["cpu"]),
        (Demand("r", 2), [node("a", 8, quarantined=True), node("b", 0)], None),
        (Demand("r", 2), [node("a", 8, quarantined=True)], ["a"]),
        (Demand("r", 2), [node("a", 8, only_run="other")], None),
        (Demand("r", 2, dedicated=True), [node("a", 8)], None),
        (Demand("r", 2, dedicated=True), [node("a", 8), node("b", 8, only_run="r")], ["b"]),
    ],
)
def test_where_a_run_goes(demand, fleet, workers):
    result = schedule([demand], fleet)
    assert result.starts.get("r") == workers
    assert ("r" in result.waits) == (workers is None)


def test_small_runs_fill_only_what_a_waiting_large_one_does_not_need():
    queue = [Demand("large", 16), Demand("small", 2), Demand("next", 2)]
    result = schedule(queue, [node("a", 6), node("b", 8), node("c", 2)])
    assert result.starts == {"small": ["c"]}
    assert "other runs hold them" in result.waits["next"]


def test_a_run_that_can_never_fit_holds_nobody_up():
    result = schedule([Demand("huge", 64), Demand("small", 2)], [node("a", 8)])
    assert result.starts == {"small": ["a"]}
    assert "64 slots" in result.waits["huge"]
    assert "8 slots on 1 ready worker" in result.waits["huge"]


def test_a_run_that_is_backing_off_keeps_its_slots():
    result = schedule([Demand("crashed", 8, backing_off=True), Demand("next", 8)], [node("a", 8)])
    assert not result.starts


@settings(derandomize=True, max_examples=100, deadline=None)
@given(
    st.lists(st.tuples(st.integers(0, 8), st.integers(0, 4)), min_size=1, max_size=6),
    st.lists(st.tuples(st.integers(1, 6), st.sampled_from([1, 2, 4])), max_size=8),
)
def test_a_run_gets_all_its_slots_or_none_and_no_slot_is_given_twice(sizes, shapes):
    fleet = [node(str(i), free, free + busy) for i, (free, busy) in enumerate(sizes)]
    queue = [Demand(str(i), groups * size, size) for i, (groups, size) in enumerate(shapes)]
    result, used = schedule(queue, fleet), Counter()
    for demand in queue:
        assert (demand.run_id in result.starts) != (demand.run_id in result.waits)
        workers = result.starts.get(demand.run_id, [])
        assert len(set(workers)) == len(workers)
        for worker in workers:
            assert demand.ranks % (len(workers) * demand.node_multiple) == 0
            used[worker] += demand.ranks // len(workers)
    assert all(used[worker.id] <= worker.free for worker in fleet)
