"""bf16, fp16 and dropout."""

from functools import partial

import pytest

from tests.engine import faults
from tests.engine.harness import small_spec, train
from tests.engine.reference import plain_run

slow = partial(pytest.param, marks=pytest.mark.slow)

BF16_ERROR = {"loss": 0.002, "val_loss": 0.002, "grad_norm": 0.02}
"""Relative to fp32, as docs/trainer.md states."""


@pytest.mark.parametrize(
    ("parallel", "model"),
    [
        ({"pipeline": 2, "schedule": "zero_bubble"}, {}),
        slow({}, {"family": "llama"}),
        slow({"pipeline": 2, "sequence": 2, "tensor": 2}, {"family": "llama"}),
        slow({"data": 2, "zero": 2}, {}),
        slow({"sequence": 2, "zero": 3}, {"recompute": True}),
    ],
    ids=str,
)
def test_bf16_tracks_fp32(parallel, model, corpus, tmp_path):
    spec = small_spec(corpus, precision="bf16", parallel=parallel, model=model, stop={"steps": 8})

    run = train(tmp_path / "run", spec)

    expected, _ = plain_run(spec, tmp_path / "cache")
    for name, error in BF16_ERROR.items():
        assert run.series(name) == pytest.approx(expected[name], rel=error), name


@pytest.mark.parametrize("zero", [1, slow(2), slow(3)])
def test_bf16_gradients_add_up_in_fp32(zero, corpus, tmp_path):
    """Summed in bf16, the last of 512 microbatches would be rounded away."""
    spec = small_spec(
        corpus,
        precision="bf16",
        model={"layers": 1, "seq_len": 8},
        parallel={"zero": zero},
        batch={"micro": 1, "global": 512},
        stop={"steps": 1},
    )

    run = train(tmp_path / "run", spec)

    expected, _ = plain_run(spec, tmp_path / "cache")
    assert run.series("grad_norm") == pytest.approx(expected["grad_norm"], rel=0.005)


@pytest.mark.parametrize(
    "parallel",
    [{"pipeline": 2}, slow({"tensor": 2, "data": 2, "zero": 2}), slow({"data": 2, "zero": 3})],
    ids=str,
)
def test_fp16_skips_on_all_ranks_when_one_overflows(parallel, corpus, tmp_path):
    spec = small_spec(
        corpus,
        precision="fp16",
        parallel=parallel,
        loss_scale={"initial": 1024, "hysteresis": 1, "window": 2},
        checkpoint={"every": 3},
        stop={"steps": 6},
    )
    overflow = partial(faults.overflow_on_last_rank, [2])

    run = train(tmp_path / "run", spec, prepare=overflow)
    resumed = train(tmp_path / "resumed", spec, prepare=overflow, resume_from=[run.checkpoints[3]])

    expected, _ = plain_run(spec, tmp_path / "cache", skipped=[2])
    assert run.series("loss") == pytest.approx(expected["loss"], rel=1e-3)
    assert run.series("grad_norm") == pytest.approx(expected["grad_norm"], rel=5e-3)
    assert list(run.series("loss_scale").values()) == [1024, 512, 512, 1024, 1024, 2048]
    assert list(run.series("skipped_steps").values()) == [0, 1, 1, 1, 1, 1]
    for name in ("loss", "loss_scale", "skipped_steps"):
        assert resumed.series(name) == {step: run.series(name)[step] for step in (4, 5, 6)}


def test_fifty_skipped_steps_in_a_row_fail_the_run(corpus, tmp_path):
    spec = small_spec(
        corpus, precision="fp16", model={"layers": 1}, batch={"global": 2}, stop={"steps": 99}
    )
    overflow = partial(faults.overflow_on_last_rank, range(3, 99))

    run = train(tmp_path / "run", spec, prepare=overflow, expect="failed")

    assert "50 steps in a row, up to step 52" in run.outcome.message


@pytest.mark.parametrize(
    ("parallel", "model"),
    [
        ({"pipeline": 2, "schedule": "zero_bubble"}, {"dropout": 0.2, "attention_dropout": 0.2}),
        slow({"data": 2, "zero": 3}, {"dropout": 0.2, "attention_dropout": 0.2}),
        slow({"tensor": 2}, {"dropout": 0.2}),
    ],
    ids=str,
)
def test_dropout_masks_survive_recomputation_and_the_layout(parallel, model, corpus, tmp_path):
    alone = train(tmp_path / "alone", small_spec(corpus, model=model))

    spec = small_spec(corpus, model=model | {"recompute": True}, parallel=parallel)
    spread = train(tmp_path / "spread", spec)

    for name in ("loss", "grad_norm", "val_loss"):
        assert spread.series(name) == pytest.approx(alone.series(name), abs=1e-5, rel=0)
    without, _ = plain_run(spec, tmp_path / "cache")
    assert alone.series("loss")[1] != pytest.approx(without["loss"][1], abs=1e-3)


def test_validation_has_no_dropout(corpus, tmp_path):
    model = {"dropout": 0.5, "attention_dropout": 0.5}
    spec = small_spec(corpus, model=model, optimizer={"lr": 1e-30}, stop={"steps": 1})

    run = train(tmp_path / "run", spec)

    expected, _ = plain_run(spec, tmp_path / "cache")
    assert run.series("val_loss") == pytest.approx(expected["val_loss"], abs=1e-5, rel=0)
