"""Cross-entropy over a vocabulary that is split between ranks.

The logits are the largest tensor of a step. They are held once, in the model's precision: the
fp32 arithmetic goes through them in blocks, and the backward pass turns them into their gradient.
"""

from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..topology import Axis
from .shards import Placement

IGNORED = -1
"""The target of a position that only fills a microbatch."""

BLOCK_ELEMENTS = {"cpu": 2**18, "cuda": 2**26}
"""Small enough for the CPU's cache; large enough to hide a GPU's kernel launches."""


def summed_cross_entropy(logits: Tensor, targets: Tensor, table: Placement, tensor: Axis) -> Tensor:
    """The fp32 sum over positions. It overwrites `logits`, which is [positions, shard's words]."""
    loss: Tensor = _CrossEntropy.apply(logits, targets, table, tensor)  # type: ignore[no-untyped-call]
    return loss


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, targets: Tensor, table: Placement, tensor: Axis
    ) -> Tensor:
        logits = logits.detach()
        words = logits.shape[1]
        logits[:, max(table.shape[0] - table.row, 0) :] = torch.finfo(logits.dtype).min  # padding

        here = (targets >= table.row) & (targets < table.row + words)
        index = (targets - table.row).clamp(0, words - 1).unsqueeze(1)
        picked = logits.gather(1, index).squeeze(1).float()
        local_total = torch.cat([_logsumexp(logits[rows]) for rows in _blocks(logits)])
        total, target_logit = _combine(local_total, picked.where(here, 0.0), tensor)

        counted = targets != IGNORED
        share = (local_total - total).exp() * counted
        at_index = ((picked - total).exp() - here.float()) * counted
        ctx.save_for_backward(logits, index, share, at_index)
        return (total - target_logit).where(counted, 0.0).sum()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        logits, index, share, at_index = ctx.saved_tensors
        factor = (share * gradient).unsqueeze(1)
        for rows in _blocks(logits):
            block = logits[rows]
            torch.mul(block.softmax(1, dtype=torch.float32), factor[rows], out=block)
        logits.scatter_(1, index, (at_index * gradient).unsqueeze(1).to(logits.dtype))
        return logits, None, None, None


def _blocks(logits: Tensor) -> Iterator[slice]:
    height = max(1, BLOCK_ELEMENTS[logits.device.type] // logits.shape[1])
    return (slice(first, first + height) for first in range(0, len(logits), height))


def _logsumexp(block: Tensor) -> Tensor:
    """Taken from log_softmax, which is one kernel where torch.logsumexp is five."""
    return block[:, 0] - block.log_softmax(1, dtype=torch.float32)[:, 0]


def _combine(total: Tensor, target_logit: Tensor, tensor: Axis) -> tuple[Tensor, Tensor]:
    """Each position's log-sum-exp and target logit over all shards, in one collective."""
    if tensor.size == 1:
        return total, target_logit
    own = torch.stack([total, target_logit])
    shards = [torch.empty_like(own) for _ in range(tensor.size)]
    dist.all_gather(shards, own, group=tensor.group)
    totals, target_logits = torch.stack(shards, dim=1)
    return totals.logsumexp(0), target_logits.sum(0)
