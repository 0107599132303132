"""The layout never changes the result: each is held to one plain torch process."""

import pytest
import torch

from stagewatch.config.load import merge
from stagewatch.worker.engine.checkpoint.reading import read_weights
from tests.engine import faults
from tests.engine.harness import small_spec, train
from tests.engine.reference import plain_run

# The length changes at every step, the batch twice, and every step is clipped. Neither the layers
# nor the 257 words divide evenly, and the validation samples fill no whole microbatch.
DEMANDING = {
    "model": {"layers": 5, "heads": 8},
    "curriculum": {"type": "linear", "start": 8, "end": 32, "steps": 3, "multiple": 4},
    "batch": {"global": 16, "rampup": {"start": 8, "increment": 4, "samples": 16}},
    "optimizer": {"clip": 0.5, "decay": "cosine", "decay_over": 8},
    "validation": {"every": 2},
}
FAMILIES = {"gpt2": {}, "llama": {"model": {"family": "llama", "kv_heads": 4}}}


def layout(model=None, curriculum=None, **parallel):
    return {"parallel": parallel, "model": model or {}, "curriculum": curriculum or {}}


UNTIED = {"tied_embeddings": False, "embedding_norm": True}
RECOMPUTE = {"recompute": True}
LAYOUTS = {
    "none": layout(),
    "gpipe": layout(pipeline=2, schedule="gpipe"),
    "1f1b-2": layout(pipeline=2),
    "1f1b-4": layout(pipeline=4),
    "interleaved": layout(pipeline=2, schedule="interleaved"),
    "zero_bubble": layout(pipeline=2, schedule="zero_bubble"),
    "data": layout(data=2),
    "tensor": layout(tensor=2),
    "sequence": layout(sequence=2),
    "zero2": layout(data=2, zero=2),
    "zero3": layout(data=2, zero=3),
    "pipeline2-data2": layout(pipeline=2, data=2),
    "pipeline4-tensor2": layout(pipeline=4, tensor=2),
    "interleaved2-sequence2-tensor2": layout(
        pipeline=2, sequence=2, tensor=2, schedule="interleaved"
    ),
}
MORE_LAYOUTS = {
    "rounds": layout(pipeline=2, round_size=2, schedule="interleaved"),
    "odd-pipeline": layout(UNTIED, pipeline=3, schedule="zero_bubble"),
    "reshape": layout(curriculum={"mode": "reshape"}, pipeline=2, sequence=2),
    "recompute-zero_bubble-tensor": layout(
        RECOMPUTE, pipeline=2, tensor=2, schedule="zero_bubble", virtual_stages=2
    ),
    "zero2-sequence-tensor": layout(UNTIED, sequence=2, tensor=2, zero=2),
    "zero3-sequence-data": layout(RECOMPUTE, sequence=2, data=2, zero=3),
    "zero3-tensor-data": layout(UNTIED, tensor=2, data=2, zero=3),
    "zero1-sequence4": layout(sequence=4),
    "tensor4": layout(UNTIED, tensor=4),
}
CASES = [
    *(pytest.param(case, id=name) for name, case in LAYOUTS.items()),
    *(pytest.param(case, id=name, marks=pytest.mark.slow) for name, case in MORE_LAYOUTS.items()),
]


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("case", CASES)
def test_layout_equals_a_plain_process(case, family, corpus, tmp_path):
    spec = small_spec(corpus, **merge(merge(DEMANDING, FAMILIES[family]), case))

    run = train(tmp_path / "run", spec)

    expected, weights = plain_run(spec, tmp_path / "cache")
    for name in ("loss", "grad_norm", "val_loss"):
        assert run.series(name) == pytest.approx(expected[name], abs=1e-5, rel=0), name
    torch.testing.assert_close(read_weights(run.checkpoints[4])[1], weights, atol=1e-5, rtol=0)
    assert list(run.series("seq_len").values()) == [16, 24, 32, 32]
    assert list(run.series("batch_size").values()) == [8, 12, 16, 16]
    assert min(expected["grad_norm"].values()) > spec.optimizer.clip


@pytest.mark.slow
@pytest.mark.parametrize("zero", [1, 2, 3])
def test_a_model_larger_than_zeros_buffers_equals_a_plain_process(zero, corpus, tmp_path):
    parallel = {"sequence": 2, "zero": zero}
    spec = small_spec(corpus, model={"layers": 2}, parallel=parallel, validation={"every": 2})

    run = train(tmp_path / "run", spec, prepare=faults.shrink_buckets)

    expected, weights = plain_run(spec, tmp_path / "cache")
    for name in ("loss", "grad_norm", "val_loss"):
        assert run.series(name) == pytest.approx(expected[name], abs=1e-5, rel=0), name
    torch.testing.assert_close(read_weights(run.checkpoints[4])[1], weights, atol=1e-5, rtol=0)
