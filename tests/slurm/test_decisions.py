from types import SimpleNamespace

import pytest

from stagewatch import StagewatchError
from stagewatch.slurm.controller import SlurmNode, seconds, to_exclude
from stagewatch.slurm.submission import shape

NODES = [SlurmNode(name, cpus=8, has_gpus=True) for name in ("a", "b", "c")]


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


def test_ranks_are_spread_evenly_with_tensor_groups_inside_a_node():
    run = SimpleNamespace(ranks=32, spec={"trainer": {"parallel": {"pipeline": 4, "data": 1}}})
    assert shape(run, 4) == (4, 8)
    with pytest.raises(StagewatchError, match="divide pipeline x data, which is 4"):
        shape(run, 8)
