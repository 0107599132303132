"""The families of models. Each is one row: its traits, and the names that transformers uses."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

from .model_spec import FamilyName, ModelSpec


@dataclass(frozen=True)
class Traits:
    """What a family fixes, and no key of the spec changes."""

    norm: Literal["layer", "rms", "rms_plus_one"] = "rms"
    """The last keeps its weight as the difference from 1."""
    norm_before: bool = True
    """A norm on the input of attention and of the feed-forward part."""
    norm_after: bool = False
    """And on their output, before it is added to the residual stream."""
    gated: bool = True
    rotary: bool = True
    """Otherwise positions are a learned table."""
    scaled_embedding: bool = False
    """Multiplied by the square root of `hidden`."""


@dataclass(frozen=True)
class Family:
    model_class: str
    keys: dict[str, str]
    """Where its config.json has each key of the spec."""
    assumed: dict[str, Any]
    """What transformers takes for a key that config.json lacks."""
    modules: dict[str, str]
    """Where its weights have each of our modules. Those that share a name are stored joined."""
    traits: Traits = field(default_factory=Traits)
    defaults: dict[str, Any] = field(default_factory=dict)
    """For keys of the spec, where they differ from Llama's."""
    output_bias: bool = True
    """Whether `attention_bias` covers the output's projection too."""
    stored: Literal["plain", "transposed", "by_head"] = "plain"
    """A layer's matrices as [in, out]; or queries, keys and values joined head by head."""
    scalings: tuple[str, ...] = ("linear", "llama3", "yarn")
    """The types of `rope_scaling` that it has."""
    dropouts: tuple[tuple[str, ...], str] = ((), "attention_dropout")
    """Where its config.json has `dropout`, and where `attention_dropout`."""
    own_code: bool = False
    """Its models were published with code in `auto_map`, which transformers has since."""


_KEYS = {
    "layers": "num_hidden_layers",
    "hidden": "hidden_size",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "head_size": "head_dim",
    "ffn_hidden": "intermediate_size",
    "vocab_size": "vocab_size",
    "max_positions": "max_position_embeddings",
    "tied_embeddings": "tie_word_embeddings",
    "norm_eps": "rms_norm_eps",
    "activation": "hidden_act",
    "rope_theta": "rope_theta",
    "rope_scaling": "rope_scaling",
}
_BIAS = {"attention_bias": "attention_bias"}
_WINDOW = {"sliding_window": "sliding_window"}
_WINDOW_BY_LAYER = _WINDOW | {"window_layers": "layer_types"}
_EXPERTS = {"experts": "num_experts", "experts_per_token": "num_experts_per_tok"}
_NORMALIZE = {"normalize_router": "norm_topk_prob"}

_ASSUMED = {
    "num_hidden_layers": 32,
    "hidden_size": 4096,
    "num_attention_heads": 32,
    "intermediate_size": 11008,
    "vocab_size": 32000,
    "max_position_embeddings": 2048,
    "tie_word_embeddings": False,
    "rms_norm_eps": 1e-6,
}
_MISTRAL = _ASSUMED | {
    "intermediate_size": 14336,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
}
_QWEN = _ASSUMED | {
    "intermediate_size": 22016,
    "num_key_value_heads": 32,
    "vocab_size": 151936,
    "max_position_embeddings": 32768,
    "use_sliding_window": False,
    "sliding_window": 4096,
}
_OLMO = _ASSUMED | {"vocab_size": 50304, "rms_norm_eps": 1e-5}

_MODULES = {
    "embed": "model.embed_tokens",
    "layers": "model.layers",
    "final_norm": "model.norm",
    "head": "lm_head",
    "attn_norm": "input_layernorm",
    "mlp_norm": "post_attention_layernorm",
    "attn_output_norm": "post_attention_layernorm",
    "mlp_output_norm": "post_feedforward_layernorm",
    "attn.q_norm": "self_attn.q_norm",
    "attn.k_norm": "self_attn.k_norm",
    "attn.out": "self_attn.o_proj",
    **{f"attn.{part}": f"self_attn.{part}_proj" for part in "qkv"},
    **{f"mlp.{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
    "experts.router": "mlp.gate",
    **{f"experts.{part}": f"mlp.experts.{{}}.{part}_proj" for part in ("gate", "up", "down")},
}

_LAYER_NORMS = Traits(norm="layer", gated=False)
_BIASES = {"attention_bias": True, "mlp_bias": True}


def _without(keys: dict[str, str], *unwanted: str) -> dict[str, str]:
    return {ours: theirs for ours, theirs in keys.items() if ours not in unwanted}


FAMILIES: dict[FamilyName, Family] = {
    "gpt2": Family(
        "GPT2LMHeadModel",
        keys={
            "layers": "n_layer",
            "hidden": "n_embd",
            "heads": "n_head",
            "ffn_hidden": "n_inner",
            "vocab_size": "vocab_size",
            "max_positions": "n_positions",
            "tied_embeddings": "tie_word_embeddings",
            "norm_eps": "layer_norm_epsilon",
            "activation": "activation_function",
        },
        assumed={"n_layer": 12, "n_embd": 768, "n_head": 12}
        | {"vocab_size": 50257, "n_positions": 1024, "tie_word_embeddings": True},
        modules={
            "embed": "transformer.wte",
            "positions": "transformer.wpe",
            "layers": "transformer.h",
            "final_norm": "transformer.ln_f",
            "head": "lm_head",
            "attn_norm": "ln_1",
            **{f"attn.{part}": "attn.c_attn" for part in "qkv"},
            "attn.out": "attn.c_proj",
            "mlp_norm": "ln_2",
            "mlp.up": "mlp.c_fc",
            "mlp.down": "mlp.c_proj",
        },
        traits=replace(_LAYER_NORMS, rotary=False),
        defaults=_BIASES | {"activation": "gelu_tanh"},
        stored="transposed",
        dropouts=(("embd_pdrop", "resid_pdrop"), "attn_pdrop"),
    ),
    "gpt_neox": Family(
        "GPTNeoXForCausalLM",
        keys=_without(_KEYS, "kv_heads", "head_size")
        | _BIAS
        | {"norm_eps": "layer_norm_eps", "parallel_residual": "use_parallel_residual"}
        | {"rope_theta": "rotary_emb_base", "rotary_share": "rotary_pct"},
        assumed=_ASSUMED
        | {"num_hidden_layers": 44, "hidden_size": 6144, "num_attention_heads": 64}
        | {"intermediate_size": 24576, "vocab_size": 50432},
        modules=_MODULES
        | {
            "embed": "gpt_neox.embed_in",
            "layers": "gpt_neox.layers",
            "final_norm": "gpt_neox.final_layer_norm",
            "head": "embed_out",
            **{f"attn.{part}": "attention.query_key_value" for part in "qkv"},
            "attn.out": "attention.dense",
            "mlp.up": "mlp.dense_h_to_4h",
            "mlp.down": "mlp.dense_4h_to_h",
        },
        traits=_LAYER_NORMS,
        defaults=_BIASES | {"activation": "gelu", "rotary_share": 0.25, "parallel_residual": True},
        stored="by_head",
    ),
    "llama": Family(
        "LlamaForCausalLM", _KEYS | _BIAS | {"mlp_bias": "mlp_bias"}, _ASSUMED, _MODULES
    ),
    "mistral": Family(
        "MistralForCausalLM", _KEYS | _WINDOW, _MISTRAL | {"sliding_window": 4096}, _MODULES
    ),
    "qwen2": Family(
        "Qwen2ForCausalLM",
        keys=_KEYS | _WINDOW_BY_LAYER,
        assumed=_QWEN | {"max_window_layers": 28},
        modules=_MODULES,
        defaults={"attention_bias": True},
        output_bias=False,
    ),
    "qwen3": Family(
        "Qwen3ForCausalLM",
        keys=_KEYS | _BIAS | _WINDOW_BY_LAYER,
        assumed=_QWEN | {"max_window_layers": 28, "head_dim": 128},
        modules=_MODULES,
        defaults={"qk_norm": "head"},
    ),
    "olmo2": Family(
        "Olmo2ForCausalLM",
        keys=_KEYS | _BIAS,
        assumed=_OLMO,
        modules=_MODULES,
        traits=Traits(norm_before=False, norm_after=True),
        defaults={"qk_norm": "all"},
    ),
    "gemma3_text": Family(
        "Gemma3ForCausalLM",
        keys=_KEYS
        | _BIAS
        | _WINDOW_BY_LAYER
        | {"activation": "hidden_activation", "attention_scalar": "query_pre_attn_scalar"}
        | {"window_rope_theta": "rope_local_base_freq"},
        assumed=_ASSUMED
        | {"num_hidden_layers": 26, "hidden_size": 2304, "intermediate_size": 9216}
        | {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256}
        | {"vocab_size": 262208, "max_position_embeddings": 131072, "tie_word_embeddings": True}
        | {"query_pre_attn_scalar": 256, "rope_theta": 1e6}
        | {"sliding_window": 4096, "sliding_window_pattern": 6},
        modules=_MODULES | {"mlp_norm": "pre_feedforward_layernorm"},
        traits=Traits(norm="rms_plus_one", norm_after=True, scaled_embedding=True),
        defaults={"qk_norm": "head", "activation": "gelu_tanh", "window_rope_theta": 1e4},
    ),
    "phi3": Family(
        "Phi3ForCausalLM",
        keys=_KEYS | _WINDOW | {"rotary_share": "partial_rotary_factor"},
        assumed=_ASSUMED
        | {"hidden_size": 3072, "intermediate_size": 8192, "vocab_size": 32064}
        | {"max_position_embeddings": 4096, "original_max_position_embeddings": 4096}
        | {"rms_norm_eps": 1e-5},
        modules=_MODULES
        | {f"attn.{part}": "self_attn.qkv_proj" for part in "qkv"}
        | {f"mlp.{part}": "mlp.gate_up_proj" for part in ("gate", "up")},
        scalings=("longrope",),
        own_code=True,
    ),
    "mixtral": Family(
        "MixtralForCausalLM",
        keys=_KEYS | _WINDOW | _EXPERTS | {"experts": "num_local_experts"},
        assumed=_MISTRAL | {"rms_norm_eps": 1e-5, "rope_theta": 1e6, "router_aux_loss_coef": 1e-3},
        modules=_MODULES
        | {
            "experts.router": "block_sparse_moe.gate",
            "experts.gate": "block_sparse_moe.experts.{}.w1",
            "experts.down": "block_sparse_moe.experts.{}.w2",
            "experts.up": "block_sparse_moe.experts.{}.w3",
        },
        defaults={"experts": 8},
    ),
    "qwen3_moe": Family(
        "Qwen3MoeForCausalLM",
        keys=_KEYS
        | _BIAS
        | _WINDOW
        | _EXPERTS
        | _NORMALIZE
        | {"expert_hidden": "moe_intermediate_size", "dense_layers": "mlp_only_layers"},
        assumed=_QWEN
        | {"num_hidden_layers": 24, "hidden_size": 2048, "intermediate_size": 6144}
        | {"num_key_value_heads": 4, "moe_intermediate_size": 768, "norm_topk_prob": False}
        | {"num_experts": 128, "num_experts_per_tok": 8, "router_aux_loss_coef": 1e-3},
        modules=_MODULES,
        defaults={"qk_norm": "head", "experts": 8},
    ),
    "olmoe": Family(
        "OlmoeForCausalLM",
        keys=_without(_KEYS, "head_size") | _BIAS | _EXPERTS | _NORMALIZE,
        assumed=_OLMO
        | {"num_hidden_layers": 16, "hidden_size": 2048, "intermediate_size": 2048}
        | {"num_attention_heads": 16, "max_position_embeddings": 4096}
        | {"num_experts": 64, "num_experts_per_tok": 8, "router_aux_loss_coef": 1e-2},
        modules=_MODULES,
        defaults={"qk_norm": "all", "experts": 8, "normalize_router": False},
    ),
}


def family_of(model: ModelSpec) -> FamilyName:
    return model.family or ("mixtral" if model.experts else "gpt2")
