"""What the probe records of real torch. This also pins the private parts of torch that it uses."""

import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest

from stagewatch.worker.probe.groups import Groups
from stagewatch.worker.watchdog.node import NodeWatch
from tests.watchdog.harness import forkrun, job_environment

WORKLOADS = Path(__file__).with_name("workloads.py")


def run(folder, names, probed=True):
    """Returns the results, and the evidence and warnings of the job at its end."""
    node = NodeWatch(folder / "watch", host="here", kill_after=600)
    environment = job_environment()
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


def test_a_call_that_torch_refuses_is_not_counted(tmp_path):
    _, ranks, _ = run(tmp_path, ["refused"])
    for rank, transfer in zip(ranks, ("send", "recv"), strict=True):
        assert [(c.op, c.seq) for c in calls_in("refused", rank)] == [(transfer, 1), ("barrier", 1)]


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
    names = ["plain", "transfers", "ddp", "fsdp", "dtensor", "compiled", "zero_three"]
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
