"""Each of these fails when DeepSpeed changes a private part that the trainer relies on.

A patch of a name that nothing reads any more would otherwise pass unnoticed.
"""

import os
import sys
from concurrent.futures import ProcessPoolExecutor
from unittest.mock import patch

import deepspeed
import pytest
import torch
from deepspeed.comm.torch import build_shm_op

from stagewatch.worker.engine.optimizer import deepspeed_internals as internals
from tests.support.forks import FORKS
from tests.support.waiting import free_port

MUON = "deepspeed.runtime.zero.muon.original_muon"


def in_a_rank(check, *arguments):
    with ProcessPoolExecutor(1, FORKS) as rank:
        return rank.submit(check, *arguments).result()


def engine_of(stage):
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", DS_ACCELERATOR="cpu")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port()))
    internals.forgo_compilers()
    model = torch.nn.Linear(4, 3)
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "managed_gradient_accumulation": False,
        "zero_optimization": {"stage": stage},
        "bf16": {"enabled": True},
    }
    optimizer = torch.optim.AdamW(model.parameters())
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]


def forward(engine):
    return engine(torch.ones(1, 4, dtype=torch.bfloat16, device=engine.device))


def step(engine):
    engine.backward(forward(engine).sum())
    engine.step()


def check_compilers():
    assert MUON not in sys.modules
    with (
        patch.object(deepspeed.ops, "_probe_compatible_ops") as probe,
        patch("torch.utils.cpp_extension.load") as build,
    ):
        step(engine_of(2))
        assert not probe.called
        assert not build.called
        del deepspeed.ops.__compatible_ops__
        probe.return_value = {}
        build_shm_op()
        assert probe.called, "the patch no longer prevents anything"
    assert not hasattr(sys.modules[MUON].muon_update, "_torchdynamo_orig_callable")


def check_partitions(stage):
    engine = engine_of(stage)
    for parameter, size, value in ((engine.module.weight, 12, 2), (engine.module.bias, 3, 5)):
        part = internals.partition_of(engine, parameter)
        assert (part.size, part.first_element) == (size, 0)
        assert any(part.master is master for master in internals.master_buffers(engine))
        part.master.data[part.start : part.start + part.size] = value
        assert (deepspeed.utils.safe_get_full_fp32_param(parameter) == value).all()
    internals.copy_masters_to_model(engine)
    assert forward(engine).tolist() == [[13, 13, 13]]


def test_start_up_probes_builds_and_compiles_nothing():
    in_a_rank(check_compilers)


@pytest.mark.parametrize("stage", [2, 3])
def test_a_partition_is_the_state_that_the_public_api_gives_and_the_model_adopts(stage):
    in_a_rank(check_partitions, stage)
