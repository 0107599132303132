"""The two all-reduces of tensor parallelism.

DeepSpeed has such a pair, but its backward drops the sum when a gradient is not contiguous. Both
are hidden from torch.compile, which would trace past an in-place collective.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..topology import Axis


def enter_shards(x: Tensor, tensor: Axis) -> Tensor:
    """Hand the same input to every shard; its gradient is the sum of theirs."""
    return x if tensor.size == 1 else _apply(_SumGradient, x, tensor.group)


def leave_shards(x: Tensor, tensor: Axis) -> Tensor:
    """Sum the shards' partial outputs."""
    return x if tensor.size == 1 else _apply(_SumOutput, x, tensor.group)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _apply(function: type[torch.autograd.Function], x: Tensor, group: dist.ProcessGroup) -> Tensor:
    result: Tensor = function.apply(x, group)
    return result


def _sum(x: Tensor, group: dist.ProcessGroup) -> Tensor:
    total = x.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=group)
    return total


class _SumGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: dist.ProcessGroup) -> Tensor:
        ctx.group = group
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _sum(gradient, ctx.group), None


class _SumOutput(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: dist.ProcessGroup) -> Tensor:
        return _sum(x, group)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None
