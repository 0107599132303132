import pytest

from stagewatch.errors import StagewatchError
from stagewatch.worker.agent.run_folder import RunFolder, prune


@pytest.fixture
def run(tmp_path):
    folder = RunFolder(tmp_path / "checkpoints" / "run")
    folder.mark(1)
    for place in ("attempt-1/step-10", "attempt-1/step-20", "script", "notes"):
        (folder.path / place).mkdir(parents=True)
        (folder.path / place / "file").touch()
    return folder.path


def test_a_checkpoint_is_pruned_alone_and_twice_does_no_harm(run):
    prune(run / "attempt-1/step-10")
    prune(run / "attempt-1/step-10")
    assert [path.name for path in (run / "attempt-1").iterdir()] == ["step-20"]


def test_only_unfinished_saves_of_earlier_attempts_are_discarded(run):
    (run / "attempt-2/step-30.partial").mkdir(parents=True)
    kept = set(run.rglob("*"))
    (run / "attempt-1/step-30.partial").mkdir()
    (run / "attempt-1/step-30.partial/file").touch()
    RunFolder(run).discard_unfinished_saves(before=2)
    assert set(run.rglob("*")) == kept


def test_pruning_a_run_spares_what_others_put_there(run):
    prune(run)
    assert [path.name for path in run.iterdir()] == ["notes"]


@pytest.mark.parametrize(
    "place",
    ["..", "notes", "attempt-1/step-10/file", "attempt-1/link", "attempt-1/..", "attempt-2/data"],
)
def test_nothing_else_is_pruned(run, tmp_path, place):
    (run / "attempt-1/link").symlink_to(run / "notes")
    (run / "attempt-2/data").mkdir(parents=True)
    before = set(tmp_path.rglob("*"))
    with pytest.raises(StagewatchError, match="not a checkpoint folder"):
        prune(run / place)
    assert set(tmp_path.rglob("*")) == before
