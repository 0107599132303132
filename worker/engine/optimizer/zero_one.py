"""ZeRO-1 on flat buffers, which the model's weights and gradients are views of.

DeepSpeed's copies each gradient twice, waits for the device at each parameter, and can overlap
its reduction only with a backward pass that it runs itself. Here a bucket is reduced in place as
soon as its last microbatch is done, and the host waits once, after the whole update is queued.
"""

import math
from collections.abc import Iterator
from itertools import accumulate
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from stagewatch.config.memory import BUCKET_ELEMENTS
from stagewatch.config.spec import OptimizerSpec

from ..model.context import Microbatch
from ..model.network import Network
from ..model.shards import Shard
from ..topology import Topology
from .base import Optimizer, Partition, make_adam

_ALIGNMENT = 128
"""Elements. The fastest matrix kernels want each weight to start on such a boundary."""
_EMBEDDING = "embed.weight"
# Torch 2.13 renamed these two.
_reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)


class ZeroOne(Optimizer):
    def __init__(self, settings: OptimizerSpec, network: Network) -> None:
        self._network, self._topology, self._clip = network, network.plan.topology, settings.clip
        self._loss_scale = 1.0
        groups = _grouped(list(network.shards()))
        self._buckets = [_Bucket(shards, self._topology) for shards in groups]
        self._homes = {id(s.parameter): bucket for bucket in self._buckets for s in bucket.shards}
        self._reducing = 0
        self.adam = make_adam(settings, [(b.shards[0], b.master) for b in self._buckets])
        self._make_state(bucket.master for bucket in self._buckets)
        assert network.plan.gradients
        network.plan.gradients.on_added = self._count

    def begin(self, microbatches: int, loss_scale: float) -> float:
        self._loss_scale, self._reducing = loss_scale, 0
        for bucket in self._buckets:
            bucket.gradients.zero_()
            bucket.awaited = microbatches * len(bucket.shards)
        return loss_scale

    def run(self, tokens: Tensor, targets: Tensor, microbatch: Microbatch) -> Tensor:
        loss: Tensor = self._network(tokens, targets, microbatch)
        if loss.requires_grad:
            loss.backward()
        return loss.detach()

    def _count(self, weight: Tensor) -> None:
        """Buckets start in one fixed order, so that all replicas agree on it."""
        self._homes[id(weight)].awaited -= 1
        while (bucket := self._buckets[self._reducing]).early and not bucket.awaited:
            bucket.start_reducing()
            self._reducing += 1

    def _apply_gradients(self) -> float | None:
        for bucket in self._buckets[self._reducing :]:
            bucket.start_reducing()
        for bucket in self._buckets:
            bucket.wait()
        self._sum_tied_gradients()
        # A copy adds nothing to the norm, unless it is not finite.
        own = [bucket.squares() * (not bucket.shards[0].is_copy) for bucket in self._buckets]
        squares = torch.stack(own).sum()
        dist.all_reduce(squares)
        norm = squares.sqrt() / self._loss_scale
        excess = ((norm + 1e-6) / (self._clip or math.inf)).clamp(min=1)
        # How GradScaler tells a fused optimizer to unscale and to skip, without the host.
        vars(self.adam).update(
            grad_scale=(excess * self._loss_scale).float(), found_inf=(~norm.isfinite()).float()
        )
        self.adam.step()
        self._copy_masters_to_model()
        return value if math.isfinite(value := norm.item()) else None

    def _sum_tied_gradients(self) -> None:
        """Both ends of a pipeline have the table in a bucket of its own, split alike."""
        embed, ends = self._network.embed, self._topology.ends
        if ends and embed and self._network.plan.arch.tied_embeddings:
            dist.all_reduce(self._homes[id(embed.weight)].master.grad, group=ends)

    def _copy_masters_to_model(self) -> None:
        for bucket in self._buckets:
            bucket.start_sharing()
        for bucket in self._buckets:
            bucket.wait()

    def _partitions(self) -> Iterator[tuple[Shard, Partition]]:
        return (pair for bucket in self._buckets for pair in bucket.partitions())


class _Bucket:
    """Parameters of one kind side by side. Each replica keeps the state of one equal slice."""

    def __init__(self, shards: list[Shard], topology: Topology) -> None:
        replicas = topology.expert_replicas if shards[0].placement.of_experts else topology.replicas
        self.shards, self._replicas = shards, replicas
        self.early, self.awaited = _is_early(shards[0]), 0
        self._work: Any = None
        sizes = (_rounded(shard.placement.local_size, _ALIGNMENT) for shard in shards)
        *self._starts, end = accumulate(sizes, initial=0)
        share = _rounded(end, _ALIGNMENT * replicas.size) // replicas.size
        self._own = slice(replicas.rank * share, (replicas.rank + 1) * share)
        self._weights = shards[0].parameter.new_zeros(share * replicas.size)
        self.gradients = torch.zeros_like(self._weights, dtype=torch.float32)
        for shard, start in zip(shards, self._starts, strict=True):
            parameter, place = shard.parameter, slice(start, start + shard.placement.local_size)
            parameter.data = self._weights[place].view_as(parameter)
            parameter.grad_dtype = torch.float32
            parameter.grad = self.gradients[place].view_as(parameter)
        self.master = self._weights[self._own].float()  # In fp32 it is those weights themselves.
        self.master.grad = self.gradients[self._own]

    def start_reducing(self) -> None:
        if self._replicas.size > 1:
            self._work = _reduce_scatter(
                self.master.grad, self.gradients, group=self._replicas.group, async_op=True
            )

    def start_sharing(self) -> None:
        own = self._weights[self._own]
        if own.dtype != torch.float32:
            own.copy_(self.master)
        if self._replicas.size > 1:
            self._work = _all_gather(self._weights, own, group=self._replicas.group, async_op=True)

    def wait(self) -> None:
        if self._work:
            self._work.wait()
        self._work = None

    def squares(self) -> Tensor:
        """In two stages, since one fp32 sum of millions loses digits."""
        rows = self.gradients[self._own].view(-1, _ALIGNMENT)
        norms: Tensor = torch.linalg.vector_norm(rows, dim=1)
        return norms.double().square().sum()

    def partitions(self) -> Iterator[tuple[Shard, Partition]]:
        for shard, start in zip(self.shards, self._starts, strict=True):
            first = max(start, self._own.start)
            if (size := min(start + shard.placement.local_size, self._own.stop) - first) > 0:
                yield shard, Partition(self.master, first - self._own.start, size, first - start)


def _grouped(shards: list[Shard]) -> list[list[Shard]]:
    """In the order in which the backward pass completes them."""
    places = {shard.name: place for place, shard in enumerate(reversed(shards))}
    groups: list[list[Shard]] = []
    filling: dict[object, tuple[list[Shard], int]] = {}
    for shard in reversed(shards):
        own, is_embedding = shard.placement, shard.name == _EMBEDDING
        kind = shard.is_matrix, shard.is_copy, own.of_experts, _is_early(shard), is_embedding
        group, size = filling.get(kind, ([], BUCKET_ELEMENTS))
        if size >= BUCKET_ELEMENTS:
            groups.append(group := [])
            size = 0
        group.append(shard)
        filling[kind] = group, size + own.local_size
    return sorted(groups, key=lambda group: (not _is_early(group[0]), places[group[-1].name]))


def _is_early(shard: Shard) -> bool:
    """Whether `WeightGradients` says when its gradient is whole. It never does for a vector."""
    return shard.is_matrix and shard.name.startswith(("layers.", "head."))


def _rounded(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple
