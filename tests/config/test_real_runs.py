"""Plans and imported commands against the trainer itself."""

import json
import math

import pytest
from typer.testing import CliRunner

from stagewatch.cli.main import build_app
from stagewatch.config.check import parse_spec
from stagewatch.config.hub import complete
from stagewatch.config.load import parse_text
from stagewatch.config.plan import plan
from stagewatch.worker.engine.checkpoint.reading import read_weights
from tests.config.specs import LEGACY, spec_with
from tests.engine.harness import train, write_corpus


def test_an_imported_command_trains_as_its_flags_define(tmp_path):
    write_corpus(tmp_path)
    curriculum = LEGACY | {"schedule_config": {"total_curriculum_step": 7, "difficulty_step": 8}}
    (tmp_path / "ds.json").write_text(json.dumps({"curriculum_learning": curriculum}))
    (tmp_path / "job.sh").write_text(
        """torchrun --nproc_per_node 2 pretrain_gpt.py --pipeline-model-parallel-size 2 \\
        --num-layers 2 --hidden-size 32 --num-attention-heads 4 --seq-length 64 \\
        --micro-batch-size 2 --global-batch-size 8 --rampup-batch-size 4 2 24 --train-samples 60 \\
        --lr 1e-2 --min-lr 1e-3 --lr-warmup-samples 12 --lr-decay-style cosine --eval-iters 1 \\
        --data-path corpus.txt --vocab-size 257 --deepspeed --deepspeed_config ds.json"""
    )
    printed = CliRunner().invoke(build_app(["import"]), ["import", str(tmp_path / "job.sh")])
    run = train(tmp_path / "run", complete(parse_spec(parse_text(printed.stdout)).trainer))

    assert list(run.series("seq_len").values()) == [16, 24, 32, 40, 48, 56, 64, 64, 64]
    assert list(run.series("batch_size").values()) == [4, 4, 4, 6, 6, 8, 8, 8, 8]
    warm_up = [1e-2 * samples / 12 for samples in (0, 4, 8)]
    decay = [
        1e-3 + 9e-3 * (1 + math.cos(math.pi * (samples - 12) / 48)) / 2
        for samples in (12, 18, 24, 32, 40, 48)
    ]
    assert list(run.series("lr").values()) == pytest.approx(warm_up + decay)


@pytest.mark.parametrize(
    "changes",
    [
        {"model": {"embedding_norm": True, "max_positions": 80}, "parallel.pipeline": 2},
        {
            "model": {"family": "llama", "kv_heads": 2, "tied_embeddings": False},
            "parallel.tensor": 2,
            "curriculum.mode": "reshape",
        },
    ],
    ids=["gpt2", "llama"],
)
def test_a_plans_counts_equal_the_runs(tmp_path, changes):
    spec = spec_with(
        {
            "model.layers": 2,
            "data.path": str(write_corpus(tmp_path)),
            "batch": {"global": 4, "rampup": {"start": 2, "increment": 1, "samples": 9}},
            "curriculum": {"start": 8, "steps": 6},
            "stop.tokens": 1200,
            "validation.every": 0,
        }
        | changes
    )
    planned, run = plan(spec), train(tmp_path / "run", complete(spec.trainer))

    (saved,) = run.records("saved")
    assert (planned.steps, planned.samples, planned.tokens) == (
        saved.step,
        saved.samples,
        saved.tokens,
    )
    assert planned.tokens == run.series("tokens")[planned.steps]
    _, weights = read_weights(run.checkpoints[saved.step])
    assert planned.parameters == sum(weight.numel() for weight in weights.values())
    assert planned.checkpoint_bytes <= saved.size
