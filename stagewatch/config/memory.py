"""An estimate of the tensors that a rank holds at its peak. docs/planning.md gives the method."""

from pydantic import BaseModel, ConfigDict

from .architecture import (
    Architecture,
    embedding_parameters,
    head_parameters,
    layer_parameters,
)
from .layout import rounds, stage_layers
from .spec import ParallelSpec, TrainerSpec

FP32 = 4
STATE_BYTES = 3 * FP32
"""For each parameter: the master weight and Adam's two moments. Checkpoints hold the same."""
BUCKET_ELEMENTS = 2**25
"""Gradients are reduced through a copy of this size. DeepSpeed's default takes 2 GB."""
_ZERO_3_LIVE_PARAMETERS = 10**9
"""How many gathered parameters DeepSpeed keeps for their next use."""


class Memory(BaseModel):
    """Bytes on each rank at one position in the pipeline, at the full length and batch."""

    model_config = ConfigDict(use_attribute_docstrings=True)

    weights: int
    gradients: int
    optimizer: int
    activations: int
    buffers: int
    """For what neighbouring stages send, and for what ZeRO 2 and 3 reduce and gather."""
    update: int
    """Needed while the optimizer steps, when the activations are gone."""
    total: int


def estimate_memory(trainer: TrainerSpec, arch: Architecture, microbatches: int) -> list[Memory]:
    """One entry for each pipeline rank. `auto` precision counts as a GPU's, bf16."""
    parallel = trainer.parallel
    layers = [len(stage) for stage in stage_layers(arch, parallel.stages)]
    longest_round = max(rounds(parallel, microbatches))
    return [
        _rank_memory(trainer, arch, rank, layers[rank :: parallel.pipeline], longest_round)
        for rank in range(parallel.pipeline)
    ]


def _rank_memory(
    trainer: TrainerSpec, arch: Architecture, rank: int, layers: list[int], microbatches: int
) -> Memory:
    parallel = trainer.parallel
    width = FP32 if trainer.precision == "fp32" else 2
    is_first, is_last = rank == 0, rank == parallel.pipeline - 1
    held = _parameters_held(arch, parallel, sum(layers), is_first, is_last)
    shard = held // (parallel.sequence * parallel.data)
    weights = width * (shard if parallel.zero == 3 else held)
    gradients = FP32 * (shard if parallel.zero > 1 else held)
    optimizer = STATE_BYTES * shard
    bucket = FP32 * min(held, BUCKET_ELEMENTS)
    update = max(FP32 * shard, bucket if parallel.zero == 1 else 0)

    token_bytes = width * trainer.batch.micro * arch.seq_len // parallel.sequence
    in_flight = _in_flight(parallel, rank, microbatches)
    values = in_flight * sum(layers) * _kept_by_layer(trainer, arch) // len(layers)
    values += _layer_activations(trainer, arch) * trainer.model.recompute
    if is_last:
        waiting = microbatches if parallel.schedule_name == "gpipe" else 1
        values += waiting * (arch.vocab_size // parallel.tensor + 2 * arch.hidden)
    activations = token_bytes * values
    buffers = token_bytes * arch.hidden * microbatches * (2 * len(layers) - is_first - is_last)
    buffers += bucket if parallel.zero > 1 else 0
    buffers += width * min(held, _ZERO_3_LIVE_PARAMETERS) if parallel.zero == 3 else 0
    return Memory(
        weights=weights,
        gradients=gradients,
        optimizer=optimizer,
        activations=activations,
        buffers=buffers,
        update=update,
        total=weights + gradients + optimizer + buffers + max(activations, update),
    )


def _parameters_held(
    arch: Architecture, parallel: ParallelSpec, layers: int, is_first: bool, is_last: bool
) -> int:
    parts = (
        (layers, layer_parameters(arch)),
        (is_first, embedding_parameters(arch)),
        (is_last, head_parameters(arch, shared=arch.tied_embeddings and is_first)),
    )
    return sum(count * (part.split // parallel.tensor + part.replicated) for count, part in parts)


def _in_flight(parallel: ParallelSpec, rank: int, microbatches: int) -> int:
    """The most forward passes of a stage that wait on this rank for their backward pass."""
    size, virtual = parallel.pipeline, parallel.stages_per_rank
    by_schedule = {
        "none": 1,
        "gpipe": microbatches,
        "1f1b": size - rank,
        "interleaved": (virtual - 1) * size + 2 * (size - 1 - rank) + 1,
        "zero_bubble": virtual * size,
    }
    return min(by_schedule[parallel.schedule_name], microbatches * virtual)


def _kept_by_layer(trainer: TrainerSpec, arch: Architecture) -> int:
    return arch.hidden if trainer.model.recompute else _layer_activations(trainer, arch)


def _layer_activations(trainer: TrainerSpec, arch: Architecture) -> int:
    """Values that a layer saves for each token. Fused attention saves no score matrix."""
    norms = 4 * arch.hidden
    attention = 2 * (arch.hidden + arch.kv_hidden)
    mlp = (4 if arch.family == "llama" else 2) * arch.ffn_hidden
    masks = arch.hidden if trainer.model.dropout else 0
    return norms + masks + (attention + mlp) // trainer.parallel.tensor
