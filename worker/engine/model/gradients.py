"""Weight gradients of matrix products, computed outside autograd.

That lets the product add straight into the fp32 gradient, with no temporary, and lets the
zero-bubble schedule put it off without walking the graph or recomputing anything.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

Product = tuple[Tensor, Tensor, Tensor]
"""A weight, the gradient of its output, and its input."""


class WeightGradients:
    """Collects products' weight gradients at once or, if `deferred`, when asked."""

    def __init__(self, deferred: bool) -> None:
        self._deferred = deferred
        self._waiting: list[Product] = []

    def add(self, product: Product) -> None:
        if self._deferred:
            self._waiting.append(product)
        else:
            _accumulate(*product)

    def take_deferred(self) -> Callable[[], None]:
        """The work put off since the last call."""
        products, self._waiting = self._waiting, []

        def finish() -> None:
            while products:
                _accumulate(*products.pop())

        return finish


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, gradients: WeightGradients | None
) -> Tensor:
    """Without `gradients` it is left to autograd, which ZeRO 2 and 3 and torch.compile rely on."""
    if gradients is None:
        return functional.linear(x, weight, bias)
    output: Tensor = _Linear.apply(x, weight, bias, gradients)  # type: ignore[no-untyped-call]
    return output


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, gradients: WeightGradients
    ) -> Tensor:
        ctx.save_for_backward(x)
        # Saved the usual way, recomputation would hand back a detached alias of the parameter.
        ctx.weight, ctx.gradients = weight, gradients
        return functional.linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, Tensor | None, None]:
        (x,) = ctx.saved_tensors
        rows = gradient.flatten(0, -2)
        ctx.gradients.add((ctx.weight, rows, x.detach().flatten(0, -2)))
        bias_gradient = rows.sum(0) if ctx.needs_input_grad[2] else None
        return (rows @ ctx.weight).view_as(x), None, bias_gradient, None


def _accumulate(weight: Tensor, gradient: Tensor, x: Tensor) -> None:
    keep = int(weight.grad is not None)
    if weight.grad is None:
        weight.grad = torch.empty_like(weight, dtype=torch.float32)
    if x.is_cuda and x.dtype != torch.float32:
        torch.addmm(weight.grad, gradient.T, x, torch.float32, beta=keep, out=weight.grad)
    else:  # the CPU has no product of 16-bit inputs with a 32-bit result
        weight.grad.addmm_(gradient.T.float(), x.float(), beta=keep)
