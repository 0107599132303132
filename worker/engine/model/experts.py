"""A mixture of experts, in place of a layer's feed-forward part. No token is dropped.

Each rank calls the same collectives whatever the routing, though they may carry nothing.
"""

from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .collectives import enter_shards, exchange, leave_shards
from .context import Context, Routing
from .gradients import linear
from .parts import Blueprint
from .products import Groups
from .shards import Placed, Placement, split_columns, split_rows, whole


class Experts(nn.Module):
    def __init__(self, plan: Blueprint) -> None:
        super().__init__()
        arch, tensor = plan.arch, plan.topology.tensor
        self.plan, self.layers = plan, len(arch.expert_layers)
        widening = split_rows(tensor, arch.expert_hidden, arch.hidden)
        self.router = Router(plan)
        self.gate = ExpertLinear(plan, widening) if arch.traits.gated else None
        self.up = ExpertLinear(plan, widening)
        self.down = ExpertLinear(plan, split_columns(tensor, arch.hidden, arch.expert_hidden))

    def forward(self, x: Tensor, context: Context) -> Tensor:
        arch, tensor = self.plan.arch, self.plan.topology.tensor
        shares = self.router(x).softmax(-1, dtype=torch.float32)
        weights, chosen = shares.topk(arch.experts_per_token)
        if arch.normalize_router:
            weights = weights / weights.sum(-1, keepdim=True)
        picks = chosen.flatten(1)
        by_row = picks.new_zeros(len(x), arch.experts)
        by_row.scatter_add_(1, picks, torch.ones_like(picks))
        load, loss = by_row.sum(0), self._balancing_loss(shares, by_row)
        context.routing = Routing(load, loss.detach())
        if factor := self.plan.router_loss * context.microbatch.row_weight / self.layers:
            weights = _AddLoss.apply(weights, loss, factor)  # type: ignore[no-untyped-call]

        order, back = _sorting(picks.flatten())
        outputs = self._spread(_take(enter_shards(x, tensor).flatten(0, 1), order, back), load)
        outputs = _take(outputs, back, order).unflatten(0, (-1, arch.experts_per_token))
        mixed = self.plan.operations.mix(outputs, enter_shards(weights, tensor).flatten(0, 1))
        return leave_shards(mixed.view_as(x), tensor)

    def _balancing_loss(self, shares: Tensor, by_row: Tensor) -> Tensor:
        """This rank's part. It is taken over each whole row, so that no layout changes it."""
        sequence = self.plan.topology.sequence
        if sequence.size > 1:
            dist.all_reduce(by_row := by_row.clone(), group=sequence.group)
        length = shares.shape[1] * sequence.size
        return (shares.sum(1) * by_row).sum() * (self.plan.arch.experts / length**2)

    def _spread(self, tokens: Tensor, load: Tensor) -> Tensor:
        """Takes tokens that are sorted by expert to their experts' ranks, and the outputs back."""
        axis = self.plan.topology.expert
        if axis.size == 1:
            return self._compute(tokens, load)
        arriving = torch.empty_like(load)
        dist.all_to_all_single(arriving, load, group=axis.group)
        # NCCL needs the sizes on the host.
        sent, received = torch.stack([load, arriving]).view(2, axis.size, -1).sum(2).tolist()
        own = torch.arange(len(load), device=load.device) % (len(load) // axis.size)
        order, back = _sorting(own.repeat_interleave(arriving, output_size=sum(received)))
        tokens = _take(exchange(tokens, sent, received, axis), order, back)
        outputs = self._compute(tokens, arriving.view(axis.size, -1).sum(0))
        return exchange(_take(outputs, back, order), received, sent, axis)

    def _compute(self, tokens: Tensor, load: Tensor) -> Tensor:
        groups = Groups(load)
        gate = self.gate(tokens, groups) if self.gate else None
        inner = self.plan.operations.activate(self.up(tokens, groups), gate)
        outputs: Tensor = self.down(inner, groups)
        return outputs


class Router(Placed):
    def __init__(self, plan: Blueprint) -> None:
        super().__init__(whole(plan.arch.experts, plan.arch.hidden), None, plan.dtype)
        self.gradients = plan.gradients

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, None, self.gradients)


class ExpertLinear(Placed):
    """One matrix of each of this rank's experts, stacked as [experts x outputs, inputs]."""

    def __init__(self, plan: Blueprint, each: Placement) -> None:
        axis, experts = plan.topology.expert, plan.arch.experts
        own, (outputs, inputs), (rows, columns) = experts // axis.size, each.shape, each.local_shape
        stacked = replace(
            each,
            shape=(experts * outputs, inputs),
            local_shape=(own * rows, columns),
            row=axis.rank * own * outputs + each.row,
            blocks=(rows, outputs) if rows < outputs else None,
            of_experts=True,
        )
        super().__init__(stacked, None, plan.dtype)
        self.gradients = plan.gradients

    def forward(self, x: Tensor, groups: Groups) -> Tensor:
        return linear(x, self.weight, None, self.gradients, groups)


def _sorting(keys: Tensor) -> tuple[Tensor, Tensor]:
    """The order that sorts the keys, and the one that undoes it."""
    order = keys.argsort(stable=True)
    places = torch.arange(len(order), device=order.device)
    return order, torch.empty_like(order).scatter_(0, order, places)


def _take(x: Tensor, order: Tensor, back: Tensor) -> Tensor:
    """The rows in this order, each first repeated as often as makes up the order's length."""
    taken: Tensor = _Take.apply(x, order, back)  # type: ignore[no-untyped-call]
    return taken


class _Take(torch.autograd.Function):
    """Autograd's own gradient of an index adds in no fixed order, and slowly."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, order: Tensor, back: Tensor) -> Tensor:
        ctx.save_for_backward(back)
        ctx.copies = len(order) // len(x) if len(x) else 1
        return x.index_select(0, order // ctx.copies)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        rows = gradient.index_select(0, *ctx.saved_tensors)
        return rows.unflatten(0, (-1, ctx.copies)).sum(1) if ctx.copies > 1 else rows, None, None


class _AddLoss(torch.autograd.Function):
    """Gives a loss its gradient when the backward pass comes by, on whichever stage it arose."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, loss: Tensor, factor: float) -> Tensor:
        ctx.factor = factor
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        return gradient, gradient.new_full((), ctx.factor), None
