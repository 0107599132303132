"""Tiny models through the real trainer at pipeline 2, held to transformers at both ends."""

import pytest

from stagewatch.worker.engine.commands import export
from stagewatch.worker.engine.data.corpus import open_corpus
from tests.engine.harness import small_spec, train, trainer_spec, write_corpus
from tests.engine.huggingface.models import load, loss_of, tiny_model


def assert_export_has_the_validation_loss(run, folder):
    ((step, expected),) = run.series("val_loss").items()
    export(str(run.checkpoints[step]), folder / "out")
    rows = open_corpus(run.spec, folder / "cache").validation(0, run.spec.validation.samples)
    assert loss_of(load(folder / "out"), rows) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(("family", "tensor"), [("gpt2", 1), ("llama", 2)])
def test_a_pretrained_model_has_transformers_loss_and_exports(tmp_path, family, tensor):
    model = tiny_model(family)
    model.save_pretrained(tmp_path / "model")
    spec = trainer_spec(
        {
            "model": {"pretrained": str(tmp_path / "model"), "seq_len": 32},
            "data": {"path": str(write_corpus(tmp_path))},
            "parallel": {"pipeline": 2, "tensor": tensor},
            "batch": {"micro": 2, "global": 4},
            "validation": {"samples": 4},
            "stop": {"steps": 1},
            "precision": "fp32",
        }
    )
    run = train(tmp_path / "run", spec)
    expected = loss_of(model, open_corpus(spec, tmp_path / "cache").train(0, 4))
    assert run.series("loss")[1] == pytest.approx(expected, abs=1e-5)
    assert_export_has_the_validation_loss(run, tmp_path)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_an_embedding_norm_is_folded_into_the_export(tmp_path, family):
    model = {"family": family, "layers": 1, "embedding_norm": True}
    run = train(tmp_path / "run", small_spec(write_corpus(tmp_path), model=model))
    assert_export_has_the_validation_loss(run, tmp_path)
