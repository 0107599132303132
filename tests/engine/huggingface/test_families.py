"""A small random model of each family, with its odd traits on, is held to transformers."""

import pytest
import torch

from stagewatch.config.architecture import architecture
from stagewatch.config.exported import NoSuchFamilyError, exported
from stagewatch.config.families import FAMILIES
from stagewatch.config.model_spec import ModelSpec
from stagewatch.config.parameters import parameter_count
from stagewatch.worker.engine.checkpoint.kept_tokenizer import settle
from stagewatch.worker.engine.data.corpus import open_corpus
from stagewatch.worker.engine.huggingface.export import write_model
from tests.engine.harness import small_spec, train, trainer_spec
from tests.engine.huggingface.models import (
    assert_export_has_the_validation_loss,
    assert_gradients_equal,
    completed,
    load,
    read_all,
    tiny_model,
)

SLIDING, FULL = "sliding_attention", "full_attention"
ORIGINAL = {"original_max_position_embeddings": 32}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "beta_fast": 4.0} | ORIGINAL
LONGROPE = {"type": "longrope", "short_factor": [1.1, 1.3, 2.0], "long_factor": [2.0, 4.0, 9.0]}
WINDOW = {"use_sliding_window": True, "sliding_window": 5}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2}
ODD = {
    "gpt2": {},
    "gpt_neox": {"hidden_size": 32, "rotary_pct": 0.5},
    "llama": {"head_dim": 16, "attention_bias": True, "mlp_bias": True}
    | {"rope_scaling": LLAMA3 | ORIGINAL},
    "mistral": {"head_dim": 8, "sliding_window": 5},
    "qwen2": WINDOW | {"max_window_layers": 1, "hidden_size": 32, "rope_scaling": YARN},
    "qwen3": WINDOW | {"head_dim": 8, "layer_types": [SLIDING, FULL], "tie_word_embeddings": True},
    "olmo2": {"attention_bias": True},
    "gemma3_text": {"head_dim": 8, "query_pre_attn_scalar": 11, "sliding_window": 5}
    | {"sliding_window_pattern": 2, "rope_local_base_freq": 20.0}
    | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    "phi3": {"hidden_size": 32, "partial_rotary_factor": 0.75, "sliding_window": 9}
    | {"rope_scaling": LONGROPE}
    | ORIGINAL,
    "mixtral": {"num_local_experts": 4, "sliding_window": 7},
    "qwen3_moe": EXPERTS
    | {"num_hidden_layers": 4, "decoder_sparse_step": 2, "head_dim": 8}
    | {"moe_intermediate_size": 10, "norm_topk_prob": True},
    "olmoe": EXPERTS | {"num_experts_per_tok": 3},
}
MORE = [
    ("gpt_neox", {"use_parallel_residual": False, "attention_bias": False, "rotary_pct": 1.0}),
    (
        "llama",
        {"head_dim": 16, "rope_scaling": YARN | {"truncate": False, "attention_factor": 2.0}},
    ),
    ("llama", {"head_dim": 16, "rope_scaling": YARN | {"mscale": 2.0, "mscale_all_dim": 0.5}}),
    ("qwen2", {"sliding_window": 5, "max_window_layers": 0}),
    ("qwen3_moe", EXPERTS | {"mlp_only_layers": [1], "moe_intermediate_size": 10}),
]
WITH_EXPERTS = [name for name in ODD if "experts" in FAMILIES[name].keys]
TOKENS = torch.arange(64).reshape(2, 32) * 4


def case(family, changes=None, **parallel):
    marks = [pytest.mark.slow] if parallel or changes else []
    return pytest.param(
        family, changes or ODD[family], parallel, id=f"{family}{parallel}", marks=marks
    )


@pytest.mark.parametrize(
    ("family", "changes", "parallel"),
    [
        *(case(family) for family in FAMILIES),
        *(case(family, changes) for family, changes in MORE),
        *(case(family, pipeline=2, tensor=2) for family in FAMILIES),
        *(case(family, pipeline=2, data=2, expert=2) for family in WITH_EXPERTS),
        case("gemma3_text", sequence=2, zero=3),
        case("qwen3", tensor=2, data=2, zero=2),
    ],
)
def test_loss_gradients_and_export_are_those_of_transformers(
    tmp_path, corpus, family, changes, parallel
):
    model = tiny_model(family, **changes)
    model.save_pretrained(tmp_path / "model")
    spec = trainer_spec(
        {
            "model": {"pretrained": str(tmp_path / "model"), "seq_len": 32},
            "data": {"path": str(corpus)},
            "parallel": parallel,
            "batch": {"micro": 1, "global": 4},
            "optimizer": {"clip": 0, "betas": [0, 0.9], "lr": 0.01},
            "validation": {"samples": 2},
            "stop": {"steps": 1},
        }
    )
    assert parameter_count(architecture(spec.model)) == model.num_parameters()

    run = train(tmp_path / "run", spec)

    rows = torch.from_numpy(open_corpus(spec, tmp_path / "cache").train_rows(0, 4).tokens)
    loss = torch.nn.functional.cross_entropy(model(rows[:, :-1]).logits.mT, rows[:, 1:])
    loss.backward()
    assert run.series("loss")[1] == pytest.approx(loss.item(), abs=1e-5)
    assert_gradients_equal(run, model, tmp_path)
    assert_export_has_the_validation_loss(run, tmp_path)


@pytest.mark.parametrize(("family", "changes"), [*ODD.items(), *MORE])
def test_an_export_is_the_model_that_was_read(tmp_path, family, changes):
    """Exports have the keys of transformers 4, so both forms of a config are read here."""
    model = tiny_model(family, **changes)
    model.save_pretrained(tmp_path / "original")
    trainer = completed(tmp_path / "original")
    weights = read_all(trainer)
    write_model(trainer, weights, settle(trainer, pytest.fail).files, tmp_path / "out")
    torch.testing.assert_close(
        load(tmp_path / "out")(TOKENS).logits, model(TOKENS).logits, atol=1e-4, rtol=0
    )
    again = completed(tmp_path / "out")
    assert architecture(again.model) == architecture(trainer.model)
    torch.testing.assert_close(read_all(again), weights, rtol=0, atol=0)


@pytest.mark.parametrize("family", WITH_EXPERTS)
def test_experts_that_were_saved_joined_are_the_same_weights(tmp_path, family):
    model = tiny_model(family, **ODD[family])
    model.save_pretrained(tmp_path / "apart")
    model.save_pretrained(tmp_path / "joined", save_original_format=False)
    apart, joined = (read_all(completed(tmp_path / name)) for name in ("apart", "joined"))
    torch.testing.assert_close(joined, apart, rtol=0, atol=0)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_config_with_nothing_in_it_is_the_default_of_transformers(tmp_path, family):
    (tmp_path / "config.json").write_text(f'{{"model_type": "{family}"}}')
    bare = architecture(completed(tmp_path).model)
    type(tiny_model(family).config)().save_pretrained(tmp_path)
    assert architecture(completed(tmp_path).model) == bare


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "exported_as"),
    [
        *(({"family": family}, family) for family in FAMILIES),
        ({"family": "gpt2", "embedding_norm": True}, "gpt2"),
        ({"family": "llama", "embedding_norm": True}, "llama"),
        ({"family": "gemma3_text", "layers": 6, "sliding_window": 5}, "gemma3_text"),
        ({"family": "llama", "qk_norm": "head"}, "qwen3"),
        ({"family": "llama", "rotary_share": 0.5}, "phi3"),
        ({"family": "llama", "experts": 4, "expert_hidden": 8}, "mixtral"),
        ({"family": "qwen3", "experts": 4, "dense_layers": [0]}, "qwen3_moe"),
    ],
    ids=str,
)
def test_a_model_from_scratch_learns_and_exports(tmp_path, corpus, model, exported_as):
    run = train(tmp_path / "run", small_spec(corpus, model={"layers": 2} | model))
    assert run.series("loss")[4] < run.series("loss")[1]
    assert_export_has_the_validation_loss(run, tmp_path)
    assert load(tmp_path / "out").config.model_type == exported_as


def test_a_mix_of_traits_that_transformers_lacks_is_not_exported():
    traits = {"family": "llama", "qk_norm": "head", "rotary_share": 0.5}
    model = ModelSpec(layers=1, hidden=16, heads=2, seq_len=8, **traits)
    with pytest.raises(NoSuchFamilyError, match=r"llama lacks model\.qk_norm, model\.rotary_share"):
        exported(model)
