"""ZeRO 2 and 3: the DeepSpeed engine around a whole network, with precision and clipping."""

import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager
from types import SimpleNamespace
from typing import Any

import deepspeed
import torch
from torch import Tensor

from stagewatch.config.memory import BUCKET_ELEMENTS
from stagewatch.config.spec import TrainerSpec
from stagewatch.errors import StagewatchError

from ..model.context import Microbatch
from ..model.network import Network
from ..model.shards import Shard
from ..topology import Topology
from . import deepspeed_internals as internals
from .base import Optimizer, Partition, make_adam


class DeepSpeedZero(Optimizer):
    def __init__(self, spec: TrainerSpec, network: Network) -> None:
        self._topology = network.plan.topology
        self._shards = list(network.shards())
        for shard in self._shards:
            # This makes the gradient norm count every weight exactly once.
            vars(shard.parameter).update(tensor_model_parallel=shard.placement.sharded)
        self.adam = make_adam(spec.optimizer, [(shard, shard.parameter) for shard in self._shards])
        _require_precision(network.plan.dtype)
        self._engine: Any = deepspeed.initialize(
            model=network,
            optimizer=self.adam,
            config=_config(spec, network.plan.dtype),
            mpu=_parallel_unit(self._topology),
        )[0]
        self._make_state(internals.master_buffers(self._engine))

    def begin(self, microbatches: int, loss_scale: float) -> float:
        self._engine.optimizer.loss_scale = loss_scale
        return loss_scale * self._topology.data.size  # The engine averages over data ranks.

    def run(self, tokens: Tensor, targets: Tensor, microbatch: Microbatch) -> Tensor:
        loss: Tensor = self._engine(tokens, targets, microbatch)
        if loss.requires_grad:
            self._engine.backward(loss)  # The model ignores its scaling, and applies its own.
        return loss.detach()

    def _apply_gradients(self) -> float | None:
        engine = self._engine
        engine.step()
        return float(engine.get_global_grad_norm()) if engine.was_step_applied() else None

    def _partitions(self) -> Iterator[tuple[Shard, Partition]]:
        for shard in self._shards:
            if part := internals.partition_of(self._engine, shard.parameter):
                yield shard, part

    def _copy_masters_to_model(self) -> None:
        internals.copy_masters_to_model(self._engine)


def start_deepspeed() -> None:
    logging.getLogger("DeepSpeed").setLevel(logging.ERROR)
    internals.forgo_compilers()
    deepspeed.init_distributed(dist_init_required=False)


def _require_precision(dtype: torch.dtype) -> None:
    if dtype not in deepspeed.get_accelerator().supported_dtypes():
        name = "fp16" if dtype == torch.float16 else "bf16"
        other = "bf16" if dtype == torch.float16 else "fp16"
        raise StagewatchError(
            f"precision is {name}, which ZeRO 2 and 3 do not support on this processor; "
            f"set precision to {other} or fp32"
        )


def partitioned_allocation(topology: Topology, dtype: torch.dtype) -> AbstractContextManager[Any]:
    """ZeRO-3 partitions each module as it is built, so the whole never exists."""
    # Left to itself, DeepSpeed partitions over data ranks alone but reduces over replicas.
    context: AbstractContextManager[Any] = deepspeed.zero.Init(
        data_parallel_group=topology.replicas.group, dtype=dtype
    )
    return context


def _config(spec: TrainerSpec, dtype: torch.dtype) -> dict[str, Any]:
    return {
        "train_micro_batch_size_per_gpu": spec.batch.micro,
        # The number of microbatches changes from step to step, so the engine must not count them.
        "gradient_accumulation_steps": 1,
        "managed_gradient_accumulation": False,
        "gradient_clipping": spec.optimizer.clip,
        "zero_optimization": {
            "stage": spec.parallel.zero,
            "contiguous_gradients": True,
            # DeepSpeed's own default, but it needs streams, which the CPU lacks.
            "overlap_comm": spec.parallel.zero == 3 and torch.cuda.is_available(),
            "reduce_bucket_size": BUCKET_ELEMENTS,
        },
        "data_types": {"grad_accum_dtype": "fp32"},
        "communication_data_type": "fp32",
        "bf16": {"enabled": dtype == torch.bfloat16},
        # A fixed scale to the engine: the trainer changes it between steps.
        "fp16": {"enabled": dtype == torch.float16, "loss_scale": 1},
        "timers": {"throughput": {"enabled": False}},
    }


def _parallel_unit(topology: Topology) -> SimpleNamespace:
    """The topology as Megatron's `mpu`, which is how DeepSpeed asks for it."""
    axes = {
        "data": topology.data,
        "sequence": topology.sequence,
        "sequence_data": topology.replicas,
        "tensor_model": topology.tensor,
        "pipeline_model": topology.pipeline,
        "model": topology.model,
    }
    getters: dict[str, object] = {}
    for name, axis in axes.items():
        for what, value in (("group", axis.group), ("rank", axis.rank), ("world_size", axis.size)):
            getters[f"get_{name}_parallel_{what}"] = lambda value=value: value
    return SimpleNamespace(**getters)
