"""This rank's part of the model. Its parameters have the names that they have in the whole."""

from collections.abc import Iterator
from functools import cached_property

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from stagewatch.config.layout import stage_layers
from stagewatch.config.spec import TrainerSpec

from ..seeds import derive_seed
from .context import Context, Microbatch, Routing
from .dropout import Dropout
from .layer import Layer
from .parts import Blueprint, Norm, Positions, Vocabulary
from .rotary import Rotary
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
        self.routing: dict[int, Routing] = {}
        """By layer, summed over the training microbatches since it was last cleared."""

        embeds = self.first or (self.last and arch.tied_embeddings)
        self.embed = Vocabulary(plan) if embeds else None
        self.embed_norm = Norm(plan) if self.first and arch.embedding_norm else None
        self.positions = Positions(plan) if self.first and not arch.traits.rotary else None
        self.layers = nn.ModuleDict(
            {str(n): Layer(plan, n) for layers in self.stages.values() for n in layers}
        )
        self.final_norm = Norm(plan) if self.last else None
        self.head = Vocabulary(plan) if self.last and not arch.tied_embeddings else None

    def shards(self) -> Iterator[Shard]:
        """In the order of the forward pass."""
        later_rank = self.plan.topology.tensor.rank > 0
        for path, module in self.named_modules():
            if isinstance(module, Placed):
                tied_copy = module is self.embed and not self.first
                for name, placement in module.placements.items():
                    is_copy = tied_copy or (later_rank and not placement.sharded)
                    yield Shard(f"{path}.{name}", getattr(module, name), placement, is_copy)

    def forward(self, tokens: Tensor, targets: Tensor, microbatch: Microbatch) -> Tensor:
        """The summed loss of a microbatch, on a rank that holds the only stage."""
        return self.loss(self.run_stage(0, tokens, microbatch), targets, microbatch.token_weight)

    def run_stage(self, stage: int, x: Tensor, microbatch: Microbatch) -> Tensor:
        """Tokens (on stage 0) or hidden states, to hidden states."""
        positions = self._positions(x, microbatch)
        if stage == 0:
            x = self._dropout(microbatch, "embedding")(self._embed(x, positions), "output")
        rotations = {kind: rotary.at(positions, x.dtype) for kind, rotary in self._rotaries.items()}
        for number in self.stages[stage]:
            layer, rotation = self.layers[str(number)], rotations.get(self._has_window(number))
            context = Context(microbatch, rotation, self._dropout(microbatch, number))
            if self.options.recompute and self.training:
                x = checkpoint(layer, x, context, use_reentrant=False, preserve_rng_state=False)
            else:
                x = layer(x, context)
            if (new := context.routing) and self.training:
                load, loss = self.routing.get(number, (0, 0))
                self.routing[number] = Routing(new.load + load, new.loss + loss)
        return x

    def loss(self, hidden: Tensor, targets: Tensor, token_weight: float) -> Tensor:
        """The last stage's hidden states, to the loss summed over positions. See `head_loss`."""
        head = self.head or self.embed
        assert head is not None
        assert self.final_norm is not None
        loss: Tensor = head(self.final_norm(hidden), targets, token_weight)
        return loss

    @cached_property
    def _rotaries(self) -> dict[bool, Rotary]:
        arch, device = self.plan.arch, self.plan.topology.device
        kinds = {self._has_window(int(number)) for number in self.layers if arch.traits.rotary}
        return {kind: Rotary(arch, device, windowed=kind) for kind in kinds}

    def _has_window(self, layer: int) -> bool:
        return layer in self.plan.arch.window_layers

    def _positions(self, x: Tensor, microbatch: Microbatch) -> Tensor:
        """Of this rank's share of the rows: the same in each, unless there are documents."""
        first = self.plan.topology.sequence.rank * x.shape[1]
        if microbatch.documents:
            return microbatch.documents.positions.view(len(x), -1)[:, first : first + x.shape[1]]
        return torch.arange(first, first + x.shape[1], device=x.device)

    def _embed(self, tokens: Tensor, positions: Tensor) -> Tensor:
        assert self.embed is not None
        x: Tensor = self.embed(tokens)
        if self.embed_norm is not None:
            x = self.embed_norm(x)
        if self.plan.arch.traits.scaled_embedding:
            # Gemma was trained with the factor rounded to the precision of the computation.
            x = x * torch.tensor(self.plan.arch.hidden**0.5).to(x.dtype).item()
        if self.positions is not None:
            x = x + self.positions(positions)
        return x

    def _dropout(self, microbatch: Microbatch, layer: int | str) -> Dropout:
        return Dropout(
            rate=self.options.dropout if self.training else 0.0,
            attention_rate=self.options.attention_dropout if self.training else 0.0,
            seed=derive_seed(microbatch.seed, layer),
            topology=self.plan.topology,
        )
