"""Reads a Hugging Face config, and refuses what the two model families would compute otherwise."""

from collections.abc import Iterator
from typing import Any

from .problems import Problem, SpecError, refuse, shown, validate
from .spec import ModelSpec

DEFAULT_SEQ_LEN = 2048
"""Recent models allow far longer sequences than one would want by default."""

_FIELD = "trainer.model.pretrained"

# Our key: (the config's key, transformers' default).
_DIMENSIONS: dict[str, dict[str, tuple[str, object]]] = {
    "gpt2": {
        "layers": ("n_layer", 12),
        "hidden": ("n_embd", 768),
        "heads": ("n_head", 12),
        "ffn_hidden": ("n_inner", None),
        "vocab_size": ("vocab_size", 50257),
        "max_positions": ("n_positions", 1024),
        "tied_embeddings": ("tie_word_embeddings", True),
        "norm_eps": ("layer_norm_epsilon", 1e-5),
    },
    "llama": {
        "layers": ("num_hidden_layers", 32),
        "hidden": ("hidden_size", 4096),
        "heads": ("num_attention_heads", 32),
        "kv_heads": ("num_key_value_heads", None),
        "ffn_hidden": ("intermediate_size", 11008),
        "vocab_size": ("vocab_size", 32000),
        "max_positions": ("max_position_embeddings", 2048),
        "tied_embeddings": ("tie_word_embeddings", False),
        "norm_eps": ("rms_norm_eps", 1e-6),
        "rope_theta": ("rope_theta", 10000.0),
    },
}
_SUPPORTED: dict[str, dict[str, tuple[object, ...]]] = {
    "gpt2": {
        "activation_function": ("gelu_new", "gelu_pytorch_tanh", "gelu_fast"),
        "scale_attn_weights": (True,),
        "scale_attn_by_inverse_layer_idx": (False,),
        "add_cross_attention": (False,),
    },
    "llama": {
        "hidden_act": ("silu", "swish"),
        "attention_bias": (False,),
        "mlp_bias": (False,),
        "rope_type": ("default",),
        "type": ("default",),
        "partial_rotary_factor": (1,),
        "rope_interleaved": (False,),
        "sliding_window": (None,),
    },
}


def with_pretrained(model: ModelSpec, config: dict[str, Any]) -> ModelSpec:
    family = str(config.get("model_type"))
    if family not in _DIMENSIONS:
        message = f"its model_type is {shown(family)}; use a model of type gpt2 or llama"
        raise SpecError([(_FIELD, message)])
    # Transformers 4 keeps rotary settings in `rope_scaling`, and 5 in `rope_parameters`.
    for key in ("rope_scaling", "rope_parameters"):
        if isinstance(config.get(key), dict):
            config = config | config[key]
    theirs = _dimensions(family, config)
    refuse([*_unsupported(theirs, config), *_conflicts(model, theirs)])
    assert theirs.max_positions
    seq_len = model.seq_len or min(theirs.max_positions, DEFAULT_SEQ_LEN)
    given = model.model_dump(exclude_none=True)
    return ModelSpec(**theirs.model_dump(exclude_none=True) | given | {"seq_len": seq_len})


def _dimensions(family: str, config: dict[str, Any]) -> ModelSpec:
    values = {
        ours: default if config.get(key) is None else config[key]
        for ours, (key, default) in _DIMENSIONS[family].items()
    }
    try:
        found = validate(ModelSpec, {"family": family, **values})
    except SpecError as error:
        raise SpecError(
            (_FIELD, f"in its config, {k} {text}") for k, text in error.errors
        ) from None
    assert found.hidden
    return found.model_copy(
        update={
            "kv_heads": found.kv_heads or found.heads,
            "ffn_hidden": found.ffn_hidden or 4 * found.hidden,
        }
    )


def _unsupported(theirs: ModelSpec, config: dict[str, Any]) -> Iterator[Problem]:
    assert theirs.hidden
    assert theirs.heads
    supported = _SUPPORTED[str(theirs.family)] | {
        "head_dim": (theirs.hidden // theirs.heads,),
        "quantization_config": (None,),
        "auto_map": (None,),
    }
    for key, values in supported.items():
        if config.get(key) not in (None, *values):
            yield Problem(
                _FIELD,
                f"its {key} is {shown(config[key])}, but the trainer's {theirs.family} has "
                f"{values[0] or 'none'} and would compute something else; use another model",
            )


def _conflicts(model: ModelSpec, theirs: ModelSpec) -> Iterator[Problem]:
    """Settings that the weights' shapes fix. The others, such as rope_theta, may be changed."""
    fixed = ["family", "layers", "hidden", "heads", "kv_heads", "ffn_hidden", "vocab_size"]
    fixed += ["tied_embeddings", "embedding_norm"] + ["max_positions"] * (theirs.family == "gpt2")
    for key in fixed:
        ours, found = getattr(model, key), getattr(theirs, key)
        if ours is not None and ours != found:
            yield Problem(
                f"trainer.model.{key}",
                f"model.{key} is {ours}, but {model.pretrained} has {found}; remove model.{key}",
            )
