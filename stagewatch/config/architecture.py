"""A model's dimensions with every default filled in, and what they add up to."""

from dataclasses import dataclass
from typing import Literal

from stagewatch.errors import StagewatchError

from .spec import ModelSpec

BYTES_VOCAB_SIZE = 257
"""The `bytes` tokenizer has a token for each byte, and one that ends a document."""


@dataclass(frozen=True)
class Architecture:
    family: Literal["gpt2", "llama"]
    layers: int
    hidden: int
    heads: int
    seq_len: int
    kv_heads: int
    ffn_hidden: int
    vocab_size: int
    max_positions: int
    tied_embeddings: bool
    norm_eps: float
    rope_theta: float
    embedding_norm: bool

    @property
    def head_size(self) -> int:
        return self.hidden // self.heads

    @property
    def kv_hidden(self) -> int:
        return self.kv_heads * self.head_size


@dataclass(frozen=True)
class Parameters:
    """The parameters of a part of the model, by whether tensor parallelism splits them."""

    split: int = 0
    replicated: int = 0

    @property
    def total(self) -> int:
        return self.split + self.replicated


def architecture(model: ModelSpec) -> Architecture:
    """A pretrained model or a tokenizer other than `bytes` needs `hub.complete` first."""
    if not (model.layers and model.hidden and model.heads and model.seq_len):
        raise StagewatchError("the model's layers, hidden, heads and seq_len are not all known")
    family = model.family or "gpt2"
    return Architecture(
        family=family,
        layers=model.layers,
        hidden=model.hidden,
        heads=model.heads,
        seq_len=model.seq_len,
        kv_heads=model.kv_heads or model.heads,
        ffn_hidden=model.ffn_hidden or default_ffn_hidden(family, model.hidden),
        vocab_size=model.vocab_size or BYTES_VOCAB_SIZE,
        max_positions=model.max_positions or model.seq_len,
        tied_embeddings=model.tied_embeddings is not False,
        norm_eps=model.norm_eps or 1e-5,
        rope_theta=model.rope_theta or 10000.0,
        embedding_norm=model.embedding_norm,
    )


def default_ffn_hidden(family: str, hidden: int) -> int:
    return 4 * hidden if family == "gpt2" else -(-8 * hidden // (3 * 64)) * 64


def embedding_parameters(arch: Architecture) -> Parameters:
    positions = arch.max_positions * arch.hidden if arch.family == "gpt2" else 0
    return Parameters(arch.vocab_size * arch.hidden, positions + arch.embedding_norm * _norm(arch))


def layer_parameters(arch: Architecture) -> Parameters:
    attention = 2 * arch.hidden * (arch.hidden + arch.kv_hidden)
    if arch.family == "llama":
        return Parameters(attention + 3 * arch.hidden * arch.ffn_hidden, 2 * _norm(arch))
    column_biases = arch.hidden + 2 * arch.kv_hidden + arch.ffn_hidden
    row_biases = 2 * arch.hidden
    return Parameters(
        attention + 2 * arch.hidden * arch.ffn_hidden + column_biases, 2 * _norm(arch) + row_biases
    )


def head_parameters(arch: Architecture, *, shared: bool) -> Parameters:
    """The final norm, and the head unless it shares the embedding's tensor."""
    return Parameters(0 if shared else arch.vocab_size * arch.hidden, _norm(arch))


def parameter_count(arch: Architecture) -> int:
    """Distinct parameters: a tied head counts once, and padding not at all."""
    return (
        embedding_parameters(arch).total
        + arch.layers * layer_parameters(arch).total
        + head_parameters(arch, shared=arch.tied_embeddings).total
    )


def _norm(arch: Architecture) -> int:
    return 2 * arch.hidden if arch.family == "gpt2" else arch.hidden
