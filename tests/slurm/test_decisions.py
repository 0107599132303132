from types import SimpleNamespace

import pytest

from stagewatch import StagewatchError
from stagewatch.slurm import controller
from stagewatch.slurm.controller import SlurmError, SlurmNode, gpus_in, seconds, to_exclude
from stagewatch.slurm.request import JobRequest

NODES = [SlurmNode(name, cpus=8, gpus=8) for name in ("a", "b", "c")]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("0:07", 7),
        ("59:58", 3598),
        ("2:00:01", 7201),
        ("3-00:00:00", 259200),
        ("UNLIMITED", float("inf")),
        ("INVALID", 0),
    ],
)
def test_slurms_durations(text, expected):
    assert seconds(text) == expected


def test_quarantined_nodes_are_excluded_unless_too_few_would_remain():
    assert to_exclude({"a", "not-in-slurm"}, NODES, needed=2) == {"a"}
    assert to_exclude({"a", "b"}, NODES, needed=2) == set()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("(null)", 0),
        ("gpu", 1),
        ("gpu:8", 8),
        ("gpu:h100:8(S:0-1),shard:64", 8),
        ("lscratch:800,gpu:a100:2(S:0,2),gpu:1g.5gb:4", 6),
        ("gpumem:no_consume:80G", 0),
    ],
)
def test_a_nodes_gpus(text, expected):
    assert gpus_in(text) == expected


def test_ranks_are_spread_evenly_with_tensor_groups_inside_a_node():
    run = SimpleNamespace(ranks=16, spec={"trainer": {"parallel": {"pipeline": 4, "data": 1}}})
    assert JobRequest(nodes=4).shape(run, NODES) == (4, 4)
    assert JobRequest().shape(run, NODES) == (2, 8)
    assert JobRequest().shape(run, [SlurmNode("a", cpus=8, gpus=0)]) == (1, 16)
    with pytest.raises(StagewatchError, match="divide pipeline x data, which is 4"):
        JobRequest(nodes=8).shape(run, NODES)


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("", "--gres=gpu:4 --cpus-per-task=4"),
        ("--gres-flags=enforce-binding --exclusive", "--gres=gpu:4"),
        ("--gres lscratch:100 -c 8", "--gres=lscratch:100,gpu:4"),
        ("--gres=gpu:h100:4 -c8", "--gres=gpu:h100:4"),
        ("--gres=none -c8", "--gres=none"),
        ("--gpus-per-node=4", "--cpus-per-task=4"),
    ],
)
def test_a_job_asks_for_gpus_and_cores_unless_the_user_has(words, expected):
    assert JobRequest().with_sbatch(words.split(), {}).resources(4, NODES) == expected.split()


def test_sbatchs_options_count_as_the_commands_own():
    words = ["-pgpu", "--mem", "0", "--exclude=a", "-N", "2", "--comment=a b", "--qos", "high"]
    request = JobRequest(account="lab").with_sbatch(words, {"SBATCH_PARTITION": "cpu"})
    assert request.placement == ["--partition=gpu", "--account=lab", "--qos=high"]
    assert (request.nodes, request.exclude) == (2, "a")
    assert request.extra == ["--mem", "0", "--comment=a b"]
    assert JobRequest().with_sbatch([], {"SBATCH_PARTITION": "gpu"}).partition == "gpu"


@pytest.mark.parametrize("word", ["--export=NONE", "--array=0-3", "--wrap=true", "--nodes=2-4"])
def test_options_that_would_break_the_job_are_refused_by_name(word):
    with pytest.raises(StagewatchError, match=word.partition("=")[0]):
        JobRequest().with_sbatch([word], {})


def test_a_busy_controller_is_asked_again_and_a_refusal_is_final(monkeypatch, tmp_path):
    monkeypatch.setattr(controller, "BUSY_PAUSES", (0, 0))
    monkeypatch.chdir(tmp_path)
    fails_once = 'test -e "$0" && echo 7 || { touch "$0"; echo "$0" >&2; false; }'
    assert controller.insist("sh", "-c", fails_once, "Socket timed out on send") == "7"
    with pytest.raises(SlurmError, match="Invalid job id"):
        controller.insist("sh", "-c", fails_once, "Invalid job id")
