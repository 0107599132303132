"""The schedule without a pipeline: each microbatch forward and backward in turn."""

import torch
from torch import Tensor

from ..probe.marks import mark
from .batches import Batch
from .zero import Zero


class Accumulation:
    def __init__(self, zero: Zero) -> None:
        self._zero = zero

    def run(self, batch: Batch, training: bool) -> Tensor:
        """This rank's summed loss. When training, the gradients are left for the update."""
        total = torch.zeros((), dtype=torch.float64, device=batch.topology.device)
        for microbatch in range(batch.microbatches):
            mark(stage=0, microbatch=microbatch)
            loss = self._zero.engine(*batch.load(microbatch), batch.dropout_seed(microbatch))
            total += loss.detach()
            if training:
                # The engine applies the loss scale, and averages over data ranks.
                self._zero.engine.backward(loss * (batch.topology.data.size / batch.tokens))
        return total
