"""The modules that hold weights: norms, tensor-parallel projections and the vocabulary's table."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from stagewatch.config.architecture import Architecture

from ..topology import Topology
from .collectives import enter_shards, leave_shards
from .gradients import WeightGradients, linear
from .loss import summed_cross_entropy
from .shards import Placed, split_columns, split_rows, whole

VOCABULARY_MULTIPLE = 8
"""Tensor cores are several times slower on a product whose sides are not multiples of 8."""


@dataclass(frozen=True)
class Blueprint:
    """What every module is built from."""

    arch: Architecture
    topology: Topology
    dtype: torch.dtype
    gradients: WeightGradients | None

    @property
    def gpt2(self) -> bool:
        return self.arch.family == "gpt2"


class Norm(Placed):
    """LayerNorm for gpt2, RMSNorm for llama."""

    def __init__(self, plan: Blueprint) -> None:
        vector = whole(plan.arch.hidden)
        super().__init__(vector, vector if plan.gpt2 else None, plan.dtype)
        self.eps = plan.arch.norm_eps

    def forward(self, x: Tensor) -> Tensor:
        if self.bias is None:
            return functional.rms_norm(x, x.shape[-1:], self.weight, self.eps)
        return functional.layer_norm(x, x.shape[-1:], self.weight, self.bias, self.eps)


class ColumnLinear(Placed):
    """Computes this rank's share of the outputs, from an input that has entered the shards."""

    def __init__(self, plan: Blueprint, outputs: int) -> None:
        tensor = plan.topology.tensor
        bias = split_rows(tensor, outputs) if plan.gpt2 else None
        super().__init__(split_rows(tensor, outputs, plan.arch.hidden), bias, plan.dtype)
        self.gradients = plan.gradients

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias, self.gradients)


class RowLinear(Placed):
    """Takes this rank's share of the inputs, and gives the whole output."""

    def __init__(self, plan: Blueprint, inputs: int) -> None:
        tensor, hidden = plan.topology.tensor, plan.arch.hidden
        bias = whole(hidden) if plan.gpt2 else None
        super().__init__(split_columns(tensor, hidden, inputs), bias, plan.dtype)
        self.tensor, self.gradients = tensor, plan.gradients

    def forward(self, x: Tensor) -> Tensor:
        if self.tensor.size == 1:
            return linear(x, self.weight, self.bias, self.gradients)
        output = leave_shards(linear(x, self.weight, None, self.gradients), self.tensor)
        return output if self.bias is None else output + self.bias


class Positions(Placed):
    """gpt2's learned position table."""

    def __init__(self, plan: Blueprint) -> None:
        super().__init__(whole(plan.arch.max_positions, plan.arch.hidden), None, plan.dtype)

    def forward(self, positions: Tensor) -> Tensor:
        return functional.embedding(positions, self.weight)


class Vocabulary(Placed):
    """A table with a row for each word, split by word. It is the embedding, the head, or both."""

    def __init__(self, plan: Blueprint) -> None:
        tensor, arch = plan.topology.tensor, plan.arch
        table = split_rows(tensor, arch.vocab_size, arch.hidden, multiple=VOCABULARY_MULTIPLE)
        super().__init__(table, None, plan.dtype)
        self.table, self.tensor, self.gradients = table, tensor, plan.gradients

    def forward(self, x: Tensor, targets: Tensor | None = None) -> Tensor:
        """Embed tokens or, given targets, score hidden states.

        One method does both, because ZeRO-3 gathers a module's weights around `forward` only.
        """
        return self._embed(x) if targets is None else self._loss(x, targets)

    def _embed(self, tokens: Tensor) -> Tensor:
        if self.tensor.size == 1:
            return functional.embedding(tokens, self.weight)
        rows = tokens - self.table.row
        here = (rows >= 0) & (rows < self.table.local_shape[0])
        vectors = functional.embedding(rows * here, self.weight)
        return leave_shards(vectors * here.unsqueeze(-1), self.tensor)

    def _loss(self, hidden: Tensor, targets: Tensor) -> Tensor:
        hidden = enter_shards(hidden, self.tensor).flatten(0, 1)
        logits = linear(hidden, self.weight, None, self.gradients)
        return summed_cross_entropy(logits, targets.flatten(), self.table, self.tensor)
