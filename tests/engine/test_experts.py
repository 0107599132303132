"""Mixtures of experts: the balancing loss, every layout, checkpoints, and collapsed routing."""

import pytest
import torch
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

from stagewatch.config.load import merge
from stagewatch.worker.engine.checkpoint.reading import read_weights
from stagewatch.worker.engine.data.corpus import open_corpus
from stagewatch.worker.engine.model import products
from stagewatch.worker.engine.model.initial import random_weight
from tests.engine import faults
from tests.engine.harness import small_spec, train, trainer_spec
from tests.engine.huggingface.models import assert_gradients_equal, tiny_model

MIXED = {
    "model": {"family": "qwen3_moe", "experts": 4, "expert_hidden": 10, "dense_layers": [1]}
    | {"router_loss": 0.5},
    "curriculum": {"start": 8, "steps": 3, "multiple": 4, "mode": "reshape"},
    "optimizer": {"clip": 0.5, "weight_decay": 0},
    "checkpoint": {"every": 2},
}
METRICS = ("loss", "router_loss", "grad_norm", "val_loss", "expert_load/layer_2")
SPREAD = {"sequence": 2, "data": 2, "expert": 4}


def mixed(corpus, model=None, **parallel):
    return small_spec(corpus, **merge(MIXED, {"parallel": parallel, "model": model or {}}))


@pytest.fixture(scope="module")
def alone(corpus, tmp_path_factory):
    return train(tmp_path_factory.mktemp("alone") / "run", mixed(corpus))


def assert_same_result(run, expected):
    for name in METRICS:
        found = run.series(name)
        assert found == pytest.approx({n: expected.series(name)[n] for n in found}, abs=1e-5), name
    ours, theirs = (read_weights(one.checkpoints[4])[1] for one in (run, expected))
    torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=0)


def pretrained(model, corpus, folder, settings):
    model.save_pretrained(folder / "model")
    trainer = {
        "model": {"pretrained": str(folder / "model"), "seq_len": 32},
        "data": {"path": str(corpus)},
        "batch": {"micro": 2, "global": 8},
        "validation": {"every": 0},
    }
    return trainer_spec(merge(trainer, settings))


def test_each_rows_balancing_loss_reaches_a_middle_stage(corpus, tmp_path):
    model = tiny_model("mixtral", num_local_experts=4, num_hidden_layers=3)
    settings = {"model.router_loss": 0.5, "parallel.pipeline": 3, "stop.steps": 1}
    spec = pretrained(
        model, corpus, tmp_path, settings | {"optimizer": {"clip": 0, "betas": [0, 0]}}
    )

    run = train(tmp_path / "run", spec)

    rows = torch.from_numpy(open_corpus(spec, tmp_path / "cache").train_rows(0, 8).tokens)
    output = model(rows[:, :-1], output_router_logits=True)
    each = [row for layer in output.router_logits for row in layer.view(8, 32, 4)]
    balance = torch.stack([load_balancing_loss_func((row,), 4, 2) for row in each]).mean()
    loss = torch.nn.functional.cross_entropy(output.logits.mT, rows[:, 1:])
    (loss + 0.5 * balance).backward()
    assert run.series("loss")[1] == pytest.approx(loss.item(), abs=1e-5)
    assert run.series("router_loss")[1] == pytest.approx(balance.item(), abs=1e-5)
    assert_gradients_equal(run, model, tmp_path)
    load = output.router_logits[1].topk(2).indices.flatten().bincount()
    assert run.series("expert_load/layer_1")[1] == pytest.approx(load.max() / load.float().mean())
    assert run.series("busiest_expert/layer_1")[1] == load.argmax()


def test_every_experts_weights_change(alone):
    weights = read_weights(alone.checkpoints[4])[1]
    names = [name for name in weights if ".experts." in name]
    assert len(names) == 3 * 4
    for name in names:
        change = weights[name] - random_weight(alone.spec, name, weights[name].shape)
        assert (change.view(4, -1).abs().amax(1) > 1e-4).all(), name
    assert not alone.records("notice")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "parallel"),
    [
        ({}, {"pipeline": 2, "data": 2, "expert": 2, "schedule": "gpipe"}),
        ({}, {"pipeline": 2, "sequence": 2, "expert": 2, "schedule": "interleaved"}),
        ({"recompute": True}, {"pipeline": 2, "data": 2, "expert": 2, "schedule": "zero_bubble"}),
        ({}, {"tensor": 2, "data": 2, "expert": 2}),
        ({}, {"data": 4, "expert": 2}),
        ({}, {"data": 2, "zero": 2}),
        ({"recompute": True}, {"sequence": 2, "zero": 3}),
    ],
    ids=str,
)
def test_no_layout_changes_the_result(model, parallel, alone, corpus, tmp_path):
    spec = mixed(corpus, model, **parallel)
    assert_same_result(train(tmp_path / "run", spec, prepare=faults.shrink_buckets), alone)


def test_a_checkpoint_resumes_with_the_experts_spread_or_not(alone, corpus, tmp_path):
    spread = train(tmp_path / "a", mixed(corpus, **SPREAD), resume_from=[alone.checkpoints[2]])
    assert_same_result(spread, alone)
    longer = small_spec(corpus, **MIXED, stop={"steps": 6})
    after = [
        train(tmp_path / name, longer, resume_from=[run.checkpoints[4]])
        for name, run in (("b", spread), ("c", alone))
    ]
    for name in METRICS:
        assert after[0].series(name) == pytest.approx(after[1].series(name), abs=1e-5), name


def test_a_rank_with_no_tokens_keeps_up_and_the_collapse_is_told_once(corpus, tmp_path):
    model = tiny_model("mixtral", num_local_experts=4, num_experts_per_tok=1)
    torch.nn.init.zeros_(model.model.layers[1].mlp.gate.weight)
    settings = {"parallel": {"data": 2, "expert": 2}, "optimizer.lr": 0, "stop.steps": 5}

    run = train(tmp_path / "run", pretrained(model, corpus, tmp_path, settings))

    assert set(run.series("expert_load/layer_1").values()) == {4}
    (notice,) = [one for one in run.records("notice") if 1 in one.data.get("layers", ())]
    assert (notice.kind, notice.data["step"]) == ("routing_collapsed", 2)
    assert "of 4 experts get almost no tokens" in notice.message


def test_the_grouped_kernel_gives_what_the_loop_does(monkeypatch):
    torch.manual_seed(0)
    groups = products.Groups(torch.tensor([5, 0, 3, 8]))
    x, gradient, weights = torch.randn(16, 8), torch.randn(16, 24), torch.randn(4, 24, 8)

    def compute():
        products.add_weight_gradient(total := torch.ones(4 * 24, 8), gradient, x, groups)
        forward = products.grouped_product(x, weights.mT, groups)
        return forward, products.grouped_product(gradient, weights, groups), total

    expected = compute()
    monkeypatch.setattr(products, "has_grouped_kernel", lambda *_: True)
    torch.testing.assert_close(compute(), expected)
