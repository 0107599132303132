import json

import pytest
from typer.testing import CliRunner

from stagewatch.cli.main import build_app
from stagewatch.errors import StagewatchError
from stagewatch.worker.engine.data.corpus import open_corpus
from stagewatch.worker.engine.targets import trainer_of_file
from tests.engine.data.corpora import PROSE, write_counting
from tests.support.cluster import Cluster, variables

SPEC = """
trainer:
  model: {layers: 1, hidden: 8, heads: 2, seq_len: 32}
  data: {path: corpus.txt}
  batch: {micro: 1, global: 4, rampup: {start: 2, increment: 2, samples: 4}}
  curriculum: {type: discrete, lengths: [8, 32], until: [3]}
  stop: {steps: 10}
"""


@pytest.fixture
def cli(tmp_path, monkeypatch):
    monkeypatch.setenv("STAGEWATCH_HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "corpus.txt").write_text(PROSE)
    (tmp_path / "run.yaml").write_text(SPEC)

    def run(*words):
        result = CliRunner().invoke(build_app(list(words)), words, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.stdout

    return run


def test_prepare_fills_the_cache_that_a_run_reads(cli, tmp_path):
    output = cli("prepare", "run.yaml", "--set", "trainer.curriculum=stored-on-a-server")
    assert f"corpus.txt: {len(PROSE.encode()) + 1:,} tokens" in output
    assert "epochs" in output
    (entry,) = (tmp_path / "home" / "cache").glob("*.tokens")
    trainer = trainer_of_file(tmp_path / "run.yaml", [], need_curriculum=True)
    assert open_corpus(trainer, entry.parent).sources[0].tokens.path == entry


def test_samples_follows_the_ramp_up_and_the_curriculum(cli, tmp_path):
    trainer = trainer_of_file(tmp_path / "run.yaml", [], need_curriculum=True)
    rows = open_corpus(trainer, tmp_path / "cache").train_rows(0, 12).tokens
    for step, first, end, length in [(1, 0, 2, 8), (3, 4, 8, 8), (4, 8, 12, 32)]:
        listing = json.loads(cli("samples", "run.yaml", str(step), "--json"))
        assert listing["skip"] == [first, end]
        tokens = [sample["tokens"] for sample in listing["samples"]]
        assert tokens == rows[first:end, : length + 1].tolist()
    assert bytes(rows[8].tolist()).decode(errors="replace") in cli("samples", "run.yaml", "4")


def test_the_printed_range_skips_exactly_that_step(cli):
    assert "add [12, 16] to data.skip" in cli("samples", "run.yaml", "5")
    skipping = cli("samples", "run.yaml", "5", "--json", "--set", "trainer.data.skip=[[12, 16]]")
    following = cli("samples", "run.yaml", "6", "--json")
    assert json.loads(skipping)["samples"] == json.loads(following)["samples"]


def test_escape_codes_and_markup_in_data_stay_text(cli, tmp_path):
    (tmp_path / "corpus.txt").write_text("\x1b[2J[/red]" * 100)
    output = cli("samples", "run.yaml", "4")
    assert "\\x1b[2J[/red]" in output
    assert "\x1b" not in output


def test_tokens_of_an_unknown_tokenizer_are_shown_as_ids(cli, tmp_path):
    write_counting(tmp_path / "ids", 1000, 40)
    settings = [
        "--set",
        f"trainer.data.path={tmp_path}/ids",
        "--set",
        "trainer.model.vocab_size=2000",
    ]
    assert "1000 1001 1002" in cli("samples", "run.yaml", "1", *settings)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["samples", "run.yaml", "11"], "ends at step 10, so it has no step 11"),
        (["samples", "run.yaml", "500"], "ends at step 10, so it has no step 500"),
        (["samples", "absent.yaml", "1"], "absent.yaml"),
        (["prepare", "script.yaml"], "runs a script"),
        (["export", "./checkpoint", "."], "is not an empty folder"),
        (["export", "./checkpoint", "out"], "checkpoint.* is not a checkpoint folder"),
    ],
)
def test_mistakes_get_a_plain_error(cli, tmp_path, words, message):
    (tmp_path / "script.yaml").write_text("script: {path: train.py}")
    with pytest.raises(StagewatchError, match=message):
        cli(*words)
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_a_run_on_the_server_is_listed_and_exported_by_name(cli, tmp_path, monkeypatch):
    with Cluster(tmp_path) as cluster:
        for name, value in variables(url=cluster.url, token=cluster.token).items():
            monkeypatch.setenv(name, value)
        cluster.start_worker()
        client = cluster.client
        run = client.wait(client.submit("run.yaml", {"name": "a", "trainer.checkpoint.every": 4}))
        assert run.state == "succeeded", run.reason
        for step in ("2", "7"):
            assert cli("samples", "a", step) == cli("samples", "run.yaml", step)

        assert "step-00000008" in cli("export", "a", "eighth", "--step", "8")
        assert "step-00000010" in cli("export", "a", "newest")
        assert (tmp_path / "newest" / "config.json").is_file()
        with pytest.raises(StagewatchError, match="no checkpoint of step 5, only of 4, 8, 10"):
            cli("export", "a", "fifth", "--step", "5")

        # Steps 1 to 4 read 12 samples, whatever the batch of the run that goes on from there.
        clone = client.clone(run, {"trainer.batch": {"global": 6, "rampup": None}}, step=4)
        client.cancel(clone)
        assert json.loads(cli("samples", clone.id, "6", "--json"))["skip"] == [18, 24]
        with pytest.raises(StagewatchError, match="ask that run for earlier steps"):
            cli("samples", clone.id, "4")
