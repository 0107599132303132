"""Reads a Hugging Face config, and refuses what the trainer would compute otherwise."""

from collections.abc import Iterator
from typing import Any

from .architecture import Architecture, architecture, layers_with_window
from .families import FAMILIES, Family
from .model_spec import ModelSpec
from .problems import Problem, SpecError, refuse, shown, validate

DEFAULT_SEQ_LEN = 2048
"""Recent models allow far longer sequences than one would want by default."""
SLIDING, FULL = "sliding_attention", "full_attention"
ACTIVATIONS = {
    "silu": ("silu", "swish"),
    "gelu": ("gelu",),
    "gelu_tanh": ("gelu_new", "gelu_pytorch_tanh", "gelu_fast"),
}
"""What transformers calls each of ours."""
ADJUSTABLE = (
    *("seq_len", "norm_eps", "rope_theta", "rope_scaling", "experts_per_token"),
    *("sliding_window", "window_layers", "window_rope_theta"),
)
"""The keys of the architecture that trained weights can go on under."""

_FIELD = "trainer.model.pretrained"
_NULLABLE = ("sliding_window", "num_key_value_heads", "head_dim")
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "scale_attn_weights": (True,),
    "sliding_window": (None,),
    "rope_interleaved": (False,),
    **dict.fromkeys(("scale_attn_by_inverse_layer_idx", "add_cross_attention"), (False,)),
    **dict.fromkeys(("use_bidirectional_attention", "router_jitter_noise"), (False,)),
    **dict.fromkeys(("attn_logit_softcapping", "final_logit_softcapping", "clip_qkv"), (None,)),
    **dict.fromkeys(("quantization_config", "per_layer_config", "auto_map"), (None,)),
}
"""The values at which these keys change nothing, in a family for which we do not read them."""


def with_pretrained(model: ModelSpec, config: dict[str, Any]) -> ModelSpec:
    theirs = read_config(config)
    refuse(_conflicts(model, theirs))
    given = model.model_dump(exclude_none=True)
    return ModelSpec(**theirs.model_dump(exclude_none=True) | given)


def read_config(config: dict[str, Any]) -> ModelSpec:
    """The model that transformers would build from it."""
    name = next((name for name in FAMILIES if name == config.get("model_type")), None)
    if not name:
        kind, known = shown(config.get("model_type")), ", ".join(FAMILIES)
        raise SpecError([(_FIELD, f"its model_type is {kind}; use a model of type {known}")])
    family = FAMILIES[name]
    given = {key: value for key, value in config.items() if value is not None or key in _NULLABLE}
    try:
        config = _with_plain_rotary_keys(family, family.assumed | given)
        values = {ours: config.get(theirs) for ours, theirs in family.keys.items()}
        values |= _activation(family, config) | _windows(family, config) | _experts(family, config)
    except (AttributeError, TypeError, ZeroDivisionError) as error:
        raise SpecError([(_FIELD, f"its config.json is malformed ({error})")]) from None
    try:
        found = validate(ModelSpec, {"family": name, **values})
    except SpecError as error:
        raise SpecError(
            (_FIELD, f"in its config, {family.keys.get(key, key)} {text}")
            for key, text in error.errors
        ) from None
    assert found.hidden
    assert found.max_positions
    found = found.model_copy(
        update={
            "seq_len": min(found.max_positions, DEFAULT_SEQ_LEN),
            "kv_heads": found.kv_heads or found.heads,
            "ffn_hidden": found.ffn_hidden or 4 * found.hidden,
        }
    )
    refuse(_unsupported(architecture(found), config))
    return found


def _with_plain_rotary_keys(family: Family, config: dict[str, Any]) -> dict[str, Any]:
    """Transformers 5 gathers in `rope_parameters` what 4 keeps in keys of their own."""
    if not family.traits.rotary:
        return config
    gathered, scaling = config.get("rope_parameters") or {}, config.get("rope_scaling") or {}
    local = gathered.get(SLIDING) or {}
    by_kind = SLIDING in gathered or FULL in gathered
    scaling = dict((gathered.get(FULL) or {}) | scaling if by_kind else scaling or gathered)
    if by_kind and not (
        "window_rope_theta" in family.keys and local.get("rope_type", "default") == "default"
    ):
        message = f"its rope_parameters are {shown(gathered)}, and the trainer scales the "
        raise SpecError([(_FIELD, message + "positions of no kind of layer alone but Gemma's")])
    moved = {
        family.keys["rope_theta"]: scaling.pop("rope_theta", None),
        family.keys.get("rotary_share", key := "partial_rotary_factor"): scaling.pop(key, None),
        "rope_local_base_freq": local.get("rope_theta"),
    }
    kind = scaling.pop("rope_type", None) or scaling.get("type", "default")
    original = "original_max_position_embeddings"
    if original in family.assumed and kind in ("su", "yarn"):  # Phi's older names.
        kind = "longrope"
    if kind in ("llama3", "yarn", "longrope"):
        fallback = scaling.get(original, config["max_position_embeddings"])
        scaling[original] = config.get(original) or fallback
    scaled = {"rope_scaling": None if kind == "default" else scaling | {"type": kind}}
    return config | {key: value for key, value in moved.items() if value is not None} | scaled


def _activation(family: Family, config: dict[str, Any]) -> dict[str, Any]:
    theirs = config.get(family.keys["activation"])
    ours = next((ours for ours, names in ACTIVATIONS.items() if theirs in names), theirs)
    return {"activation": ours}


def _windows(family: Family, config: dict[str, Any]) -> dict[str, Any]:
    switched_off = "use_sliding_window" in family.assumed and not config["use_sliding_window"]
    if switched_off or "sliding_window" not in family.keys:
        return {"sliding_window": None, "window_layers": None}
    count = config["num_hidden_layers"]
    if kinds := config.get("layer_types"):
        return {"window_layers": [number for number, kind in enumerate(kinds) if kind == SLIDING]}
    if "max_window_layers" in family.assumed:
        return {"window_layers": list(range(config["max_window_layers"], count))}
    if "sliding_window_pattern" in family.assumed:
        return {"window_layers": layers_with_window(count, config["sliding_window_pattern"])}
    return {}


def _experts(family: Family, config: dict[str, Any]) -> dict[str, Any]:
    """As in transformers, the balancing loss counts only where the config asks for the logits."""
    if "experts" not in family.keys:
        return {}
    values = {
        "experts": config.get("num_local_experts", config.get("num_experts")),
        "router_loss": config["router_aux_loss_coef"] * bool(config.get("output_router_logits")),
    }
    if "dense_layers" in family.keys:
        skipped = layers_with_window(
            config["num_hidden_layers"], config.get("decoder_sparse_step", 1)
        )
        values["dense_layers"] = sorted({*skipped, *(config.get("mlp_only_layers") or ())})
    return values


def _unsupported(theirs: Architecture, config: dict[str, Any]) -> Iterator[Problem]:
    family = FAMILIES[theirs.family]
    neutral = _NEUTRAL | {
        "head_dim": (theirs.head_size,),
        "partial_rotary_factor": (theirs.rotary_share,),
        "attention_bias": (theirs.attention_bias,),
        "mlp_bias": (theirs.mlp_bias,),
    }
    if family.own_code:
        del neutral["auto_map"]
    for key, values in neutral.items():
        if key not in family.keys.values() and config.get(key) not in (None, *values):
            yield Problem(
                _FIELD,
                f"its {key} is {shown(config[key])}, but the trainer's {theirs.family} has "
                f"{values[0] or 'none'} and would compute something else; use another model",
            )
    kinds = config.get("layer_types") or ()
    by_layer = "window_layers" in family.keys
    allowed = (FULL, SLIDING) if by_layer else (SLIDING if theirs.sliding_window else FULL,)
    if odd := [kind for kind in kinds if kind not in allowed]:
        yield Problem(
            _FIELD,
            f"its layer_types hold {shown(odd[0])}, which the trainer's {theirs.family} would "
            "compute otherwise; use another model",
        )


def _conflicts(model: ModelSpec, theirs: ModelSpec) -> Iterator[Problem]:
    """Settings that the weights fix."""
    arch = architecture(theirs)
    free = [*ADJUSTABLE, *["max_positions"] * arch.traits.rotary]
    for key, ours in model:
        found = getattr(arch, key, ours)
        if key not in free and ours not in (None, found, getattr(theirs, key)):
            yield Problem(
                f"trainer.model.{key}",
                f"model.{key} is {ours}, but {model.pretrained} has {found}; remove model.{key}",
            )
