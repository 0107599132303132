import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from stagewatch.config.check import parse_curriculum, parse_spec
from stagewatch.config.defaults import revise
from stagewatch.config.load import merge
from stagewatch.config.plan import plan
from stagewatch.config.problems import SpecError, key_paths
from stagewatch.config.spec import RunSpec
from tests.config.specs import MINIMAL, problems_with, spec_with

PIPELINE_4 = {"parallel.pipeline": 4, "batch": {"micro": 2, "global": 16}}
RAMP = {"start": 8, "increment": 8, "samples": 400}
LINEAR = {"start": 8, "steps": 20}
LLAMA = {"model.family": "llama"}

# The changes, the field that is blamed, and words that its message must hold.
REFUSALS = [
    ({"model.layer": 3}, "model.layer", "did you mean layers?"),
    ({"lr": 3}, "lr", "did you mean trainer.optimizer.lr?"),
    ({"batch.xyz": 3}, "batch.xyz", "micro, global, rampup"),
    ({"parallel.schedule": "interleave"}, "parallel.schedule", "did you mean interleaved?"),
    ({"model.layers": True}, "model.layers", "whole number"),
    ({"model.layers": 2.5}, "model.layers", "is 2.5"),
    ({"model.layers": None}, "model.layers", "is missing"),
    ({"optimizer.lr": "0,001"}, "optimizer.lr", "decimal point"),
    ({"optimizer.lr": float("nan")}, "optimizer.lr", "must be a number"),
    ({"data.path": "a\0b"}, "data.path", "NUL"),
    ({"data.path": [{"path": "a", "weight": 0}]}, "data.path.0.weight", "more than 0"),
    ({"data.split": [0, 1, 1]}, "data.split", "nothing for training"),
    ({"data.skip": [[5, 5]]}, "data.skip.0", "[5, 6]"),
    ({"model.vocab_size": 256}, "model.vocab_size", "257"),
    ({"model.heads": 5}, "model.heads", "use 4 or 8 heads"),
    ({"model.kv_heads": 2}, "model.kv_heads", "llama"),
    ({**LLAMA, "model.kv_heads": 3}, "model.kv_heads", "use 2 or 4"),
    ({**LLAMA, "model.hidden": 60}, "model.heads", "model.hidden to 64"),
    ({"model.max_positions": 32}, "model.seq_len", "32 positions"),
    ({"parallel.pipeline": 5}, "parallel.pipeline", "raise model.layers to 5"),
    ({**PIPELINE_4, "parallel.schedule": "interleaved"}, "parallel.pipeline", "8 stages"),
    ({**PIPELINE_4, "parallel.schedule": "none"}, "parallel.schedule", "use 1f1b"),
    ({**PIPELINE_4, "parallel.zero": 2}, "parallel.zero", "ZeRO-1"),
    ({**PIPELINE_4, "parallel.round_size": 3}, "parallel.round_size", "raise it to 4"),
    ({"parallel.zero": 0}, "parallel.zero", "1, 2 or 3"),
    ({"parallel": {"pipeline": 2, "virtual_stages": 2}}, "parallel.virtual_stages", "interleaved"),
    ({"parallel.tensor": 3}, "parallel.tensor", "use 2 or 4"),
    ({**LLAMA, "model.kv_heads": 1, "parallel.tensor": 2}, "parallel.tensor", "kv_heads"),
    ({"parallel": {"tensor": 2, "sequence": 4}}, "parallel.sequence", "use 2"),
    ({"parallel.tensor": 2, "model.ffn_hidden": 99}, "model.ffn_hidden", "raise it to 100"),
    ({"optimizer.decay": "wsd"}, "optimizer.cooldown", "is missing"),
    ({"optimizer.cooldown": 5}, "optimizer.cooldown", "needs optimizer.decay: wsd"),
    ({"data.path": [{"path": "a", "weight": [[5, 1], [5, 2]]}]}, "data.path.0.weight", "must rise"),
    ({"data.path": [{"path": "a", "weight": [[5, 1], [9, 0]]}]}, "data.path", "0 after 9 samples"),
    ({"data.path": [{"path": "a", "weight": [0, 0.9]}]}, "data.path.0.weight.0", "must be a list"),
    ({**LLAMA, "model.head_size": 5}, "model.head_size", "make that even"),
    ({**LLAMA, "model.rotary_share": 0.2}, "model.rotary_share", "make that even"),
    ({"model.rotary_share": 0.5}, "model.rotary_share", "rotary positions"),
    ({"model.window_layers": [0]}, "model.window_layers", "without model.sliding_window"),
    ({"model": {"sliding_window": 8, "window_layers": [4]}}, "model.window_layers", "from 0"),
    ({"model.router_loss": 0.1}, "model.router_loss", "without model.experts"),
    ({"model": {"experts": 2, "experts_per_token": 3}}, "model.experts_per_token", "lower it"),
    ({"model": {"experts": 2, "dense_layers": [0, 1, 2, 3]}}, "model.dense_layers", "no layer"),
    ({"parallel": {"data": 2, "expert": 2}}, "parallel.expert", "has no experts"),
    ({"model.experts": 3, "parallel": {"data": 2, "expert": 2}}, "parallel.expert", "1 or 3"),
    ({"model.experts": 4, "parallel.expert": 2}, "parallel.expert", "adds no ranks"),
    (
        {"model.experts": 4, "parallel": {"data": 2, "expert": 2, "zero": 2}},
        "parallel.zero",
        "only ZeRO-1",
    ),
    (
        {"model": {"experts": 4, "expert_hidden": 7}, "parallel.tensor": 2},
        "model.expert_hidden",
        "raise it to 8",
    ),
    ({"model": {"family": "gpt2", "experts": 4}, "export": "out"}, "export", "lacks model.experts"),
    ({**PIPELINE_4, "batch.global": 4}, "batch.global", "2 microbatches; raise batch.global to 8"),
    ({"parallel.data": 3, "batch.global": 16}, "batch.global", "raise it to 18"),
    ({"batch.rampup": RAMP}, "batch.global", "is missing"),
    ({**PIPELINE_4, "batch.rampup": RAMP | {"start": 4}}, "batch.rampup.start", "to 8"),
    ({**PIPELINE_4, "batch.rampup": RAMP | {"start": 32}}, "batch.rampup.start", "above"),
    ({**PIPELINE_4, "batch.rampup": RAMP | {"increment": 1}}, "batch.rampup.increment", "to 2"),
    (
        {**PIPELINE_4, "batch.rampup": RAMP | {"increment": 6}},
        "batch.rampup.increment",
        "divides 8",
    ),
    ({"batch": {"global": "8M", "rampup": RAMP}}, "batch.rampup.increment", "limit"),
    ({"curriculum": {"start": 8}}, "curriculum.steps", "needs start and steps"),
    ({"curriculum": LINEAR | {"end": 128}}, "curriculum.end", "lower curriculum.end to 64"),
    ({"curriculum": LINEAR | {"start": 96}}, "curriculum.start", "above"),
    ({"curriculum": LINEAR | {"degree": 3}}, "curriculum.degree", "type: root"),
    ({"curriculum": LINEAR, "model.seq_len": "16M"}, "curriculum.multiple", "limit"),
    ({"curriculum": "warm"}, "curriculum", "only a server"),
    (
        {"curriculum": {"type": "discrete", "lengths": [8, 16], "until": [2, 4]}},
        "curriculum.until",
        "give 1",
    ),
    (
        {"curriculum": {"type": "discrete", "lengths": [8, 16, 32], "until": [4, 4]}},
        "curriculum.until",
        "must rise",
    ),
    ({"parallel.sequence": 2, "model.seq_len": 63}, "model.seq_len", "use 64"),
    ({"parallel.sequence": 2, "curriculum": LINEAR | {"end": 63}}, "curriculum.end", "step 21"),
    (
        {"parallel.sequence": 4, "curriculum": LINEAR | {"multiple": 2}},
        "curriculum.multiple",
        "a length of 10",
    ),
    ({"stop.steps": None}, "stop", "has no rule"),
    ({"stop.steps": "1e15"}, "stop", "limit"),
    ({"stop.steps": 10**400}, "stop.steps", "at most"),
    ({"optimizer.min_lr": 1}, "optimizer.min_lr", "above optimizer.lr"),
    (
        {"optimizer": {"decay": "cosine", "warmup": 20, "decay_over": 10}},
        "optimizer.decay_over",
        "warm-up lasts until 20",
    ),
    (
        {"optimizer.decay": "cosine", "stop": {"steps": None, "minutes": 5}},
        "optimizer.decay_over",
        "add stop.steps",
    ),
]


@pytest.mark.parametrize(("changes", "field", "words"), REFUSALS)
def test_a_spec_that_cannot_run_is_refused_with_field_and_mend(changes, field, words):
    assert words in problems_with(changes)[f"trainer.{field}"]


@pytest.mark.parametrize(
    ("data", "field"),
    [
        ({}, "trainer"),
        ([], ""),
        ({"trainer": MINIMAL, "script": {"path": "a.py"}}, "script"),
        ({"script": {"path": "a.py", "env": {"A=B": "c"}}}, "script.env"),
        ({"script": {"path": "a.py", "args": "--lr 1"}}, "script.args"),
        ({"script": {"path": "a.py"}, "name": "\ud800"}, "name"),
        ({"script": {"path": "a.py"}, "watchdog": {"kill_after": "soon"}}, "watchdog.kill_after"),
    ],
)
def test_refusals_outside_the_trainer(data, field):
    with pytest.raises(SpecError) as caught:
        parse_spec(data)
    assert [problem.field for problem in caught.value.errors] == [field]


def test_independent_problems_come_together():
    found = problems_with({**PIPELINE_4, "batch.global": 4, "model.heads": 5})
    assert found.keys() == {"trainer.batch.global", "trainer.model.heads"}


def test_a_minimal_spec_gets_defaults_and_parses_to_itself():
    spec = spec_with({"curriculum": LINEAR})
    assert spec.trainer.parallel.schedule == "none"
    assert (spec.trainer.batch.global_, spec.trainer.curriculum.end) == (8, 64)
    assert spec.trainer.model.dropout == 0
    assert parse_spec(spec.model_dump(mode="json")) == spec


@pytest.mark.parametrize(
    ("parallel", "batch"),
    [({"pipeline": 4}, 8), ({"data": 3}, 9), ({"pipeline": 4, "data": 4}, 16)],
)
def test_the_default_batch_fits_the_layout(parallel, batch):
    assert spec_with({"parallel": parallel}).trainer.batch.global_ == batch


def test_a_new_layout_keeps_the_batch_and_gets_its_own_schedule():
    moved = parse_spec(revise(spec_with({"parallel.data": 3}), {"trainer.parallel.pipeline": 2}))
    assert (moved.trainer.parallel.schedule, moved.trainer.batch.global_) == ("1f1b", 9)


def test_a_stored_curriculum_is_inlined():
    stored = {"warm": parse_curriculum(LINEAR).model_dump(mode="json")}
    spec = parse_spec({"trainer": MINIMAL | {"curriculum": "warm"}}, stored.get)
    assert spec == spec_with({"curriculum": LINEAR})
    with pytest.raises(SpecError, match="'cold', but there is none"):
        parse_spec({"trainer": MINIMAL | {"curriculum": "cold"}}, stored.get)


# The two that name files would look in the Hugging Face cache.
KEYS = st.sampled_from(
    [".".join(path) for path in key_paths(RunSpec) if path[-1] not in ("tokenizer", "pretrained")]
)
SCALARS = st.sampled_from([None, True, 0, 1, 2, 3, 64, 2**16, 10**18, "1e999", "root", "tokens"])
VALUES = SCALARS | st.floats() | st.text(max_size=3) | st.lists(SCALARS, max_size=3)


@settings(
    derandomize=True, max_examples=150, deadline=None, suppress_health_check=list(HealthCheck)
)
@given(st.dictionaries(KEYS, VALUES, max_size=2))
def test_any_values_give_a_plan_or_a_spec_error(changes):
    base = merge(MINIMAL, {**PIPELINE_4, "batch.rampup": RAMP, "curriculum": LINEAR})
    try:
        spec = parse_spec(merge({"trainer": base}, changes))
    except SpecError as error:
        problems = error.errors
        assert problems
    else:
        assert plan(spec).ranks >= 1


@pytest.mark.parametrize("env", [["HF_TOKEN=hunter2"], {"HF_TOKEN": ["hunter2"]}])
def test_a_refusal_does_not_repeat_a_secret(env):
    with pytest.raises(SpecError, match=r"script\.env.*must be") as refusal:
        parse_spec({"script": {"path": "train.py", "env": env}})
    assert "hunter2" not in str(refusal.value)
