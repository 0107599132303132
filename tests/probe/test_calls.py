"""What the probe records of real torch. This also pins the private parts of torch that it uses."""

import json
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest

from stagewatch.worker.probe.groups import Groups
from stagewatch.worker.watchdog.node import NodeWatch
from tests.watchdog.harness import forkrun, job_environment

WORKLOADS = Path(__file__).with_name("workloads.py")


def run(folder, names, probed=True, **variables):
    """Returns the results, and the evidence and warnings of the job at its end."""
    node = NodeWatch(folder / "watch", host="here", kill_after=600)
    environment = job_environment(**variables)
    with subprocess.Popen(
        [*forkrun(WORKLOADS, 2), *names],
        env=node.environment(environment) if probed else environment,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        lines = []
        while lines.count("finished\n") < 2:
            lines.append(process.stdout.readline())
            assert lines[-1], "the job failed"
        evidence, warnings = node.capture(), node.warnings()
    assert process.returncode == 0
    return sorted(line for line in lines if line.startswith("result")), evidence.ranks, warnings


def calls_in(function, rank):
    return [
        call
        for call in rank.calls
        if any(frame.function == function for frame in rank.sites[call.site])
    ]


def test_calls_are_recorded_whole(tmp_path):
    _, ranks, warnings = run(tmp_path, ["plain", "transfers", "unawaited", "ddp"])
    first, second = ranks
    assert {call.state for rank in ranks for call in rank.calls} == {"done"}

    plain = calls_in("plain", first)
    assert [(c.seq, c.op, c.peer, c.numel_in, c.numel_out, c.dtype) for c in plain] == [
        (1, "all_reduce", None, 6, 6, "float32"),
        (2, "broadcast", 1, 6, 6, "float32"),
        (3, "all_gather", None, 6, 12, "float32"),
        (4, "gather", 0, 6, 12, "float32"),
        (5, "scatter", 0, 12, 6, "float32"),
        (6, "all_to_all_single", None, 6, 6, "float32"),
        (7, "reduce", 0, 6, 6, "int64"),
        (8, "all_reduce", None, None, None, None),
        (9, "monitored_barrier", None, None, None, None),
        (10, "barrier", None, None, None, None),
    ]
    assert (plain[5].sent, plain[5].expected) == ([3, 3], [3, 3])
    assert "dist.broadcast(tensor, 1)" in [frame.source for frame in first.sites[plain[1].site]]
    assert all(call.thread == first.process.pid and call.age > call.duration for call in plain)

    transfers = calls_in("transfers", second)
    assert [(call.op, call.peer, call.tag, call.seq) for call in transfers] == [
        ("new_group", None, 0, 1),
        ("recv", 0, 5, 1),
        ("recv", 0, 5, 2),
        ("send", 0, 0, 1),
        ("recv", 0, 0, 1),
    ]
    group = second.groups[transfers[0].group]
    assert (list(group.ranks), group.backend, group.timeout) == ([0, 1], "gloo", 240)
    assert [(w.kind, "4 min 0 s" in w.message) for w in warnings] == [("short_timeout", True)]

    (unawaited,) = [call for call in first.calls if call.numel_in == 5]
    assert unawaited.thread != first.process.pid
    gradients = [call for call in calls_in("train", first) if call.op == "all_reduce"]
    assert [call.numel_in for call in gradients] == [72] * 3


@pytest.fixture(scope="module")
def oddities(tmp_path_factory):
    """One launch for several tests, with a Flight Recorder that forgets quickly."""
    names = ["refused", "old_calls_that_nobody_waits_for", "released", "two_backends"]
    names += ["sharded", "traced", "compiled_transfer", "graphed"]
    folder = tmp_path_factory.mktemp("oddities")
    results, ranks, _ = run(folder, names, TORCH_FR_BUFFER_SIZE="6")
    return SimpleNamespace(results=results, ranks=ranks, folder=folder)


def test_a_call_that_torch_refuses_is_not_counted(oddities):
    for rank, transfer in zip(oddities.ranks, ("send", "recv"), strict=True):
        assert [(c.op, c.seq) for c in calls_in("refused", rank)] == [(transfer, 1), ("barrier", 1)]


def test_each_way_to_gather_or_scatter_shards_is_recorded_once(oddities):
    calls = calls_in("sharded", oddities.ranks[0])
    gather, scatter = ("all_gather_into_tensor", 3, 6), ("reduce_scatter_tensor", 6, 3)
    assert [(call.op, call.numel_in, call.numel_out) for call in calls] == [
        *(gather, scatter, gather, scatter, gather, gather),
        ("reduce_scatter_tensor_coalesced", 6, 3),
    ]
    assert all(call.duration is not None for call in calls)


def test_a_call_that_is_only_traced_is_not_counted(oddities):
    assert calls_in("traced", oddities.ranks[0]) == []


def test_calls_that_flight_recorder_has_forgotten_are_done_once_a_later_one_is(oddities):
    assert [call.state for call in oddities.ranks[0].calls if call.numel_in == 9] == ["done"] * 12


def test_the_probe_keeps_no_tensor_alive(oddities):
    assert "result 0 released True\n" in oddities.results


def test_calls_on_the_cpu_are_counted_apart_in_a_group_of_two_backends(oddities):
    rank = oddities.ranks[0]
    made, reduced = calls_in("two_backends", rank)
    assert (made.seq, reduced.seq, reduced.group) == (1, 1, f"{made.group}#cpu")
    assert rank.groups[reduced.group].backend == "gloo"


def test_groups_with_calls_that_cannot_be_counted_are_marked(oddities):
    rank = oddities.ranks[0]
    (graphed,), (compiled,) = calls_in("graphed", rank), calls_in("compiled_transfer", rank)
    marked = {name for name, group in rank.groups.items() if group.miscounted}
    assert (graphed.op, marked) == ("new_group", {graphed.group, compiled.group})


def test_flight_recorder_is_left_alone_while_a_graph_is_captured(oddities):
    files = [oddities.folder / f"watch/ranks/{rank.process.pid}.answer" for rank in oddities.ranks]
    assert [len(json.loads(file.read_text())["flight_recorder"]) > 0 for file in files] == [
        True,
        False,
    ]


def test_a_group_that_gets_a_destroyed_ones_name_has_a_history_of_its_own():
    labels = []
    groups = Groups(None, SimpleNamespace(note=lambda kind, name, **_: labels.append(name)))
    for _ in range(2):
        for _ in range(2):
            groups.add("5f1c", [0, 1], "nccl", None)
        groups.forget()
    assert labels == ["5f1c", "5f1c#1.1", "5f1c#2", "5f1c#2.1"]


@pytest.mark.slow
def test_frameworks_are_seen_and_compute_exactly_what_they_do_without_the_probe(tmp_path):
    names = ["plain", "sharded", "transfers", "ddp", "fsdp", "dtensor", "compiled", "zero_three"]
    results, (rank, _), warnings = run(tmp_path / "probed", names)
    assert results == run(tmp_path / "bare", names, probed=False)[0]
    assert len(results) == 2 * len(names)
    assert [warning.kind for warning in warnings] == ["short_timeout"]
    assert {call.state for call in rank.calls} == {"done"}
    gathers_and_scatters = {"all_gather_into_tensor", "reduce_scatter_tensor"}
    assert {call.op for call in calls_in("fsdp", rank)} == gathers_and_scatters
    assert {call.op for call in calls_in("zero_three", rank)} >= gathers_and_scatters
    assert [call.duration is not None for call in calls_in("dtensor", rank)] == [True]
    assert [call.op for call in rank.calls if call.numel_in == 7] == ["all_reduce"] * 2


def test_the_missing_work_of_a_synchronous_nccl_call_unboxes_to_none():
    import torch.distributed as dist

    from stagewatch.worker.probe.operators import unbox_work

    assert unbox_work(dist.Work.boxed(None)) is None
