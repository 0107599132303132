"""This rank's part of the model. Its parameters have the names that they have in the whole."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from stagewatch.config.layout import stage_layers
from stagewatch.config.spec import TrainerSpec

from ..seeds import derive_seed
from .dropout import Dropout
from .layer import Layer, rotation_at
from .parts import Blueprint, Norm, Positions, Vocabulary
from .shards import Placed, Shard


class Network(nn.Module):
    def __init__(self, spec: TrainerSpec, plan: Blueprint) -> None:
        super().__init__()
        arch, pipeline = plan.arch, plan.topology.pipeline
        self.options, self.plan = spec.model, plan
        self.stage_count = spec.parallel.stages
        split = stage_layers(arch, self.stage_count)
        self.stages = {s: split[s] for s in range(pipeline.rank, self.stage_count, pipeline.size)}
        """The layers of each stage on this rank."""
        self.first, self.last = pipeline.rank == 0, pipeline.rank == pipeline.size - 1

        embeds = self.first or (self.last and arch.tied_embeddings)
        self.embed = Vocabulary(plan) if embeds else None
        self.embed_norm = Norm(plan) if self.first and arch.embedding_norm else None
        self.positions = Positions(plan) if self.first and plan.gpt2 else None
        self.layers = nn.ModuleDict(
            {str(number): Layer(plan) for layers in self.stages.values() for number in layers}
        )
        self.final_norm = Norm(plan) if self.last else None
        self.head = Vocabulary(plan) if self.last and not arch.tied_embeddings else None
        if spec.model.compile:
            for layer in self.layers.values():
                layer.compile()

    def shards(self) -> Iterator[Shard]:
        for path, module in self.named_modules():
            if isinstance(module, Placed):
                tied_copy = module is self.embed and not self.first
                for name, placement in module.placements.items():
                    yield Shard(f"{path}.{name}", getattr(module, name), placement, tied_copy)

    def forward(self, tokens: Tensor, targets: Tensor, seed: int) -> Tensor:
        """The summed loss of a microbatch, on a rank that holds the only stage."""
        return self.loss(self.run_stage(0, tokens, seed), targets)

    def run_stage(self, stage: int, x: Tensor, seed: int) -> Tensor:
        """Tokens (on stage 0) or hidden states, to hidden states. `seed` is the microbatch's."""
        first_position = self.plan.topology.sequence.rank * x.shape[1]
        positions = torch.arange(first_position, first_position + x.shape[1], device=x.device)
        if stage == 0:
            x = self._dropout(seed, "embedding")(self._embed(x, positions), "output")
        rotation = None if self.plan.gpt2 else rotation_at(positions, self.plan.arch, x.dtype)
        for number in self.stages[stage]:
            layer, dropout = self.layers[str(number)], self._dropout(seed, number)
            if self.options.recompute and self.training:
                x = checkpoint(
                    layer, x, rotation, dropout, use_reentrant=False, preserve_rng_state=False
                )
            else:
                x = layer(x, rotation, dropout)
        return x

    def loss(self, hidden: Tensor, targets: Tensor) -> Tensor:
        """The last stage's hidden states, to the loss summed over positions."""
        head = self.head or self.embed
        assert head is not None
        assert self.final_norm is not None
        loss: Tensor = head(self.final_norm(hidden), targets)
        return loss

    def _embed(self, tokens: Tensor, positions: Tensor) -> Tensor:
        assert self.embed is not None
        x: Tensor = self.embed(tokens)
        if self.embed_norm is not None:
            x = self.embed_norm(x)
        if self.positions is not None:
            x = x + self.positions(positions)
        return x

    def _dropout(self, seed: int, layer: int | str) -> Dropout:
        return Dropout(
            rate=self.options.dropout if self.training else 0.0,
            attention_rate=self.options.attention_dropout if self.training else 0.0,
            seed=derive_seed(seed, layer),
            topology=self.plan.topology,
        )
