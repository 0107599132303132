import io
import os
import tarfile

import pytest

from stagewatch import StagewatchError
from stagewatch.client.packing import pack
from stagewatch.client.submission import read_submission
from stagewatch.protocol.requests import MAX_CODE_BYTES


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text.encode())


def packed_names(folder):
    with tarfile.open(fileobj=io.BytesIO(pack(folder))) as archive:
        return set(archive.getnames())


def test_it_leaves_out_what_git_would(tmp_path):
    ignored = ["a.log", "data/x.bin", "sub/b.log", "sub/local.txt", "outer.tmp"]
    kept = {"train.py", "sub/keep.log", "sub/data", "local.txt"}
    rules = {".gitignore": "\ufeff*.log\r\ndata/\r\n", "sub/.gitignore": "!keep.log\n/local.txt\n"}
    write(tmp_path, {".git/HEAD": "", ".gitignore": "*.tmp\n"})
    write(tmp_path / "project", {**dict.fromkeys([*ignored, *kept], ""), **rules})
    assert packed_names(tmp_path / "project") == kept | set(rules)


def test_environments_homes_and_linked_folders_stay_behind(tmp_path, monkeypatch):
    write(tmp_path, {"p/a.py": "", "p/env/pyvenv.cfg": "", "p/state/token": "", "corpus/x": ""})
    (tmp_path / "p/corpus").symlink_to(tmp_path / "corpus")
    monkeypatch.setenv("STAGEWATCH_HOME", str(tmp_path / "p/state"))
    assert packed_names(tmp_path / "p") == {"a.py"}


def test_the_same_files_give_the_same_archive(tmp_path):
    write(tmp_path, {"train.py": "print()"})
    first = pack(tmp_path)
    os.utime(tmp_path / "train.py", (1, 1))
    assert pack(tmp_path) == first


def test_a_folder_past_the_limit_is_refused_with_its_largest_file(tmp_path):
    with open(tmp_path / "weights.pt", "wb") as file:
        file.truncate(MAX_CODE_BYTES + 1)
    with pytest.raises(StagewatchError, match=r"weights\.pt.*\.gitignore"):
        pack(tmp_path)


def test_a_relative_script_takes_its_folder_along(tmp_path):
    write(tmp_path, {"run.yaml": "script: {path: src/a.py, cwd: src}", "src/a.py": ""})
    spec, folder = read_submission(tmp_path / "run.yaml", {}, upload=True)
    assert (spec["script"], folder) == ({"path": "src/a.py", "cwd": "src"}, tmp_path)


@pytest.mark.parametrize(("path", "upload"), [("{}/a.py", True), ("a.py", False)])
def test_any_other_script_is_expected_on_the_workers(tmp_path, path, upload):
    write(tmp_path, {"run.yaml": f"script: {{path: {path.format(tmp_path)}}}", "a.py": ""})
    spec, folder = read_submission(tmp_path / "run.yaml", {}, upload=upload)
    assert (spec["script"]["path"], folder) == (str(tmp_path / "a.py"), None)


@pytest.mark.parametrize(("path", "why"), [("a.py", "ignored"), ("b.py", "does not exist")])
def test_a_script_that_would_not_arrive_is_refused(tmp_path, path, why):
    write(tmp_path, {"run.yaml": f"script: {{path: {path}}}", "a.py": "", ".gitignore": "a.py"})
    with pytest.raises(StagewatchError, match=why):
        read_submission(tmp_path / "run.yaml", {}, upload=True)
