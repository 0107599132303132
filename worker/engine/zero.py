"""The DeepSpeed engine around a rank's network: ZeRO, precision, clipping and AdamW."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import deepspeed
import torch

from stagewatch.config.memory import BUCKET_ELEMENTS
from stagewatch.config.spec import TrainerSpec
from stagewatch.errors import StagewatchError

from . import deepspeed_internals as internals
from .checkpoint.pieces import KINDS, Piece, cut
from .model.network import Network
from .model.shards import Shard
from .topology import Topology


class Zero:
    def __init__(self, spec: TrainerSpec, network: Network) -> None:
        self._topology = network.plan.topology
        self._shards = list(network.shards())
        for shard in self._shards:
            # These two make the gradient norm count every weight exactly once.
            vars(shard.parameter).update(
                tensor_model_parallel=shard.placement.sharded, ds_pipe_replicated=shard.tied_copy
            )
        self._adam = _adam(spec, self._shards)
        self.engine: Any = deepspeed.initialize(
            model=network,
            optimizer=self._adam,
            config=_config(spec, network.plan.dtype),
            mpu=_parallel_unit(self._topology),
        )[0]
        if spec.parallel.zero == 1:
            for shard in self._shards:
                # DeepSpeed's own fp32 accumulation under ZeRO-1 is wrong with a split backward.
                shard.parameter.grad_dtype = torch.float32
            if self._topology.replicas.size == 1:
                internals.forgo_reduction(self.engine)
        for master in internals.master_buffers(self.engine):
            # Adam would make its state at the first step, but a checkpoint is loaded before that.
            self._adam.state[master] = {
                "step": torch.zeros((), device=master.device),
                "exp_avg": torch.zeros_like(master),
                "exp_avg_sq": torch.zeros_like(master),
            }

    @property
    def loss_scale(self) -> float:
        return float(self.engine.optimizer.loss_scale)

    @loss_scale.setter
    def loss_scale(self, value: float) -> None:
        self.engine.optimizer.loss_scale = value

    def update(self, lr: float) -> float | None:
        """Apply the gradients and return their norm; or, on all ranks, None if it is not finite."""
        for group in self._adam.param_groups:
            group["lr"] = lr
        self.engine.step()
        return float(self.engine.get_global_grad_norm()) if self.engine.was_step_applied() else None

    def pieces(self, *, copies: bool) -> Iterator[Piece]:
        """Views of this rank's fp32 state. Without `copies`, all ranks' pieces tile the model."""
        for shard in self._shards:
            replicated = not shard.placement.sharded and self._topology.tensor.rank > 0
            part = internals.partition_of(self.engine, shard.parameter)
            if part is None or (not copies and (replicated or shard.tied_copy)):
                continue
            state = {"weight": part.master.detach(), **self._adam.state[part.master]}
            for kind in KINDS:
                values = state[kind][part.start : part.start + part.size]
                yield from cut(shard.name, kind, values, part.first_element, shard.placement)

    def adopt_pieces(self, updates: int) -> None:
        """Start from what was written into the pieces, as if after so many updates."""
        for state in self._adam.state.values():
            state["step"].fill_(updates)
        internals.copy_masters_to_model(self.engine)


def start_deepspeed(dtype: torch.dtype) -> None:
    logging.getLogger("DeepSpeed").setLevel(logging.ERROR)
    internals.forgo_compilers()
    deepspeed.init_distributed(dist_init_required=False)
    if dtype not in deepspeed.get_accelerator().supported_dtypes():
        name = "fp16" if dtype == torch.float16 else "bf16"
        other = "bf16" if dtype == torch.float16 else "fp16"
        raise StagewatchError(
            f"precision is {name}, which this machine's processor does not support; "
            f"set precision to {other} or fp32"
        )


@contextmanager
def allocation(spec: TrainerSpec, topology: Topology, dtype: torch.dtype) -> Iterator[None]:
    """Build modules on the device. ZeRO-3 partitions each at once, so the whole never exists."""
    if spec.parallel.zero < 3:
        with topology.device:
            yield
    else:
        # Left to itself, DeepSpeed partitions over data ranks alone but reduces over replicas.
        with deepspeed.zero.Init(data_parallel_group=topology.replicas.group, dtype=dtype):
            yield


def _adam(spec: TrainerSpec, shards: list[Shard]) -> torch.optim.AdamW:
    settings = spec.optimizer
    matrices = [shard.parameter for shard in shards if len(shard.placement.shape) == 2]
    vectors = [shard.parameter for shard in shards if len(shard.placement.shape) == 1]
    groups = [
        {"params": matrices, "weight_decay": settings.weight_decay},
        {"params": vectors, "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, settings.lr, settings.betas, settings.eps, fused=True)


def _config(spec: TrainerSpec, dtype: torch.dtype) -> dict[str, Any]:
    stage = spec.parallel.zero
    return {
        "train_micro_batch_size_per_gpu": spec.batch.micro,
        # The number of microbatches changes from step to step, so the engine must not count them.
        "gradient_accumulation_steps": 1,
        "managed_gradient_accumulation": False,
        "gradient_clipping": spec.optimizer.clip,
        "zero_optimization": {
            "stage": stage,
            # Under ZeRO-1 this would hook into a backward pass that torch's schedules run.
            "contiguous_gradients": stage > 1,
            "overlap_comm": False,
            "reduce_bucket_size": BUCKET_ELEMENTS,
        },
        "data_types": {"grad_accum_dtype": "fp32"} if stage > 1 else {},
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
    return SimpleNamespace(
        **{
            f"get_{name}_parallel_{what}": lambda value=value: value
            for name, axis in axes.items()
            for what, value in {
                "group": axis.group,
                "rank": axis.rank,
                "world_size": axis.size,
            }.items()
        }
    )
