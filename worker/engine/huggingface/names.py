"""Where transformers keeps each of our parameters. Loading and export read this one table."""

from typing import NamedTuple

from stagewatch.config.architecture import Architecture

BODY_PREFIX = {"gpt2": "transformer.", "llama": "model."}
HEAD = "lm_head.weight"


class Stored(NamedTuple):
    """One of transformers' tensors."""

    parts: tuple[str, ...]
    """Our parameters, which it joins along their first dimension."""
    shape: tuple[int, ...]
    """Of each part."""
    transposed: bool = False
    """GPT-2's Conv1D keeps its weight as [in, out]."""


def stored_tensors(arch: Architecture) -> dict[str, Stored]:
    """All tensors of transformers' causal language model of this architecture, by their names."""
    body = _gpt2(arch) if arch.family == "gpt2" else _llama(arch)
    tensors = {BODY_PREFIX[arch.family] + name: stored for name, stored in body.items()}
    if not arch.tied_embeddings:
        tensors[HEAD] = Stored(("head.weight",), (arch.vocab_size, arch.hidden))
    return tensors


def _gpt2(arch: Architecture) -> dict[str, Stored]:
    hidden, ffn = arch.hidden, arch.ffn_hidden
    tensors = {
        "wte.weight": Stored(("embed.weight",), (arch.vocab_size, hidden)),
        "wpe.weight": Stored(("positions.weight",), (arch.max_positions, hidden)),
    }

    def add(theirs: str, ours: list[str], *shape: int) -> None:
        weights = tuple(f"{name}.weight" for name in ours)
        tensors[f"{theirs}.weight"] = Stored(weights, shape, transposed=len(shape) == 2)
        tensors[f"{theirs}.bias"] = Stored(tuple(f"{name}.bias" for name in ours), shape[:1])

    for number in range(arch.layers):
        block, layer = f"h.{number}", f"layers.{number}"
        add(f"{block}.ln_1", [f"{layer}.attn_norm"], hidden)
        add(f"{block}.attn.c_attn", [f"{layer}.attn.{part}" for part in "qkv"], hidden, hidden)
        add(f"{block}.attn.c_proj", [f"{layer}.attn.out"], hidden, hidden)
        add(f"{block}.ln_2", [f"{layer}.mlp_norm"], hidden)
        add(f"{block}.mlp.c_fc", [f"{layer}.mlp.up"], ffn, hidden)
        add(f"{block}.mlp.c_proj", [f"{layer}.mlp.down"], hidden, ffn)
    add("ln_f", ["final_norm"], hidden)
    return tensors


def _llama(arch: Architecture) -> dict[str, Stored]:
    hidden, ffn = arch.hidden, arch.ffn_hidden
    layer = {
        "input_layernorm": ("attn_norm", (hidden,)),
        "self_attn.q_proj": ("attn.q", (hidden, hidden)),
        "self_attn.k_proj": ("attn.k", (arch.kv_hidden, hidden)),
        "self_attn.v_proj": ("attn.v", (arch.kv_hidden, hidden)),
        "self_attn.o_proj": ("attn.out", (hidden, hidden)),
        "post_attention_layernorm": ("mlp_norm", (hidden,)),
        "mlp.gate_proj": ("mlp.gate", (ffn, hidden)),
        "mlp.up_proj": ("mlp.up", (ffn, hidden)),
        "mlp.down_proj": ("mlp.down", (hidden, ffn)),
    }
    return {
        "embed_tokens.weight": Stored(("embed.weight",), (arch.vocab_size, hidden)),
        **{
            f"layers.{number}.{theirs}.weight": Stored((f"layers.{number}.{ours}.weight",), shape)
            for number in range(arch.layers)
            for theirs, (ours, shape) in layer.items()
        },
        "norm.weight": Stored(("final_norm.weight",), (hidden,)),
    }
