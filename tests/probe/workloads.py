"""Two ranks communicate in every way that torch offers, and print what they computed."""

import contextlib
import datetime
import functools
import importlib
import os
import sys
import threading

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.multiprocessing.reductions import StorageWeakRef


def plain():
    tensor = torch.ones(6) + rank
    dist.all_reduce(tensor)
    dist.broadcast(tensor, 1)
    dist.all_gather(list(torch.ones(2, 6)), tensor)
    dist.gather(tensor, list(torch.ones(2, 6)) if rank == 0 else None)
    dist.scatter(tensor, list(torch.ones(2, 6)) if rank == 0 else None)
    dist.all_to_all_single(torch.ones(6), tensor)
    dist.reduce(tensor.long(), 0)
    dist.all_reduce(tensor.to_sparse())
    dist.monitored_barrier()
    dist.barrier()
    return tensor


def transfers():
    group = dist.new_group([0, 1], timeout=datetime.timedelta(seconds=240))
    tensor = torch.ones(3, dtype=torch.int64) + rank
    for source in (0, None):
        if rank == 0:
            dist.send(tensor, 1, group, tag=5)
        else:
            dist.recv(tensor, source, group, tag=5)
    ends = [(dist.isend, tensor), (dist.irecv, tensor.clone())]
    for work in dist.batch_isend_irecv([dist.P2POp(*end, 1 - rank, group) for end in ends]):
        work.wait()
    return tensor


def sharded():
    """By the methods' two names, and from C++ as compiled code does."""
    part, whole, world = torch.ones(3) + rank, torch.ones(6), dist.group.WORLD
    dist.all_gather_single(whole, part)
    dist.reduce_scatter_single(part, whole, async_op=True).wait()
    world._allgather_base(whole, part).wait()
    world._reduce_scatter_base(part, whole).wait()
    native = torch.ops._c10d_functional
    for group in (world, world.group_name):
        functional.wait_tensor(native.all_gather_into_tensor_out(part, 2, group, out=whole))
    functional.wait_tensor(native.reduce_scatter_tensor_out(whole, "sum", 2, world, out=part))
    return part


def traced():
    """Only rank 0 traces, so a recorded call would look like a mismatch."""
    if rank == 0:
        importlib.import_module("torch.distributed._tools.fake_collectives")
        with FakeTensorMode():
            dist.all_gather_single(torch.ones(4), torch.ones(2), async_op=True)
            dist.all_reduce(torch.ones(2), async_op=True)
            dist.isend(torch.ones(2), 1)
    return torch.ones(1)


def refused():
    """Only rank 0 makes the calls that torch refuses."""
    tensor = torch.ones(2, 2)
    if rank == 0:
        with contextlib.suppress(RuntimeError, ValueError):
            dist.send(tensor.T, 1)
        with contextlib.suppress(RuntimeError, ValueError):
            dist.all_gather([torch.ones(4)], tensor)
    (dist.recv if rank else dist.send)(tensor, 1 - rank)
    dist.barrier()
    return tensor


def unawaited():
    tensor = torch.ones(5)
    thread = threading.Thread(target=dist.all_reduce, args=[tensor], kwargs={"async_op": True})
    thread.start()
    thread.join()
    dist.barrier()
    return tensor


def old_calls_that_nobody_waits_for():
    for _ in range(12):
        dist.all_reduce(torch.ones(9), async_op=True)
    dist.barrier()
    return torch.ones(1)


def released():
    """The tensor of a call that another thread made is freed once it has been waited for."""
    works, tensor = [], torch.ones(11)
    storage = StorageWeakRef(tensor.untyped_storage())
    reduce = functools.partial(dist.all_reduce, tensor, async_op=True)
    thread = threading.Thread(target=lambda call: works.append(call()), args=[reduce])
    thread.start()
    thread.join()
    works.pop().wait()
    del tensor, reduce
    for _ in range(20):  # Gloo's threads and Flight Recorder let go of it in their own time.
        dist.barrier()
    return torch.tensor(storage.expired())


def two_backends():
    group = dist.new_group([0, 1], backend="cpu:gloo,cuda:gloo")
    dist.all_reduce(torch.ones(13), group=group)
    return torch.ones(1)


def compiled_transfer():
    group, tensor = dist.new_group([0, 1]), torch.ones(14)
    if hasattr(torch.ops._c10d_functional, "isend"):
        start = torch.ops._c10d_functional.irecv if rank else torch.ops._c10d_functional.isend
        functional.wait_tensor(start(tensor, 1 - rank, 0, group.group_name))
    return tensor


def graphed():
    """Rank 1 is left in mid-capture."""
    group, graph = dist.new_group([0, 1]), object()
    torch.cuda.CUDAGraph.capture_begin(graph)
    dist.all_reduce(torch.ones(15), group=group)
    if rank == 0:
        torch.cuda.CUDAGraph.capture_end(graph)
    return torch.ones(1)


def train(model):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(3):
        loss = model(torch.ones(2, 8) * (rank + 1)).square().mean()
        loss.backward()
        optimizer.step()
    return loss


def ddp():
    return train(torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8)))


def fsdp():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    return train(fully_shard(torch.nn.Linear(8, 8), mesh=init_device_mesh("cpu", (2,))))


def dtensor():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import DTensor, Shard

    return DTensor.from_local(
        torch.rand(4), init_device_mesh("cpu", (2,)), [Shard(0)]
    ).full_tensor()


def compiled():
    @torch.compile(backend="aot_eager", fullgraph=True)
    def whole(tensor):
        return functional.all_reduce(tensor.sin(), "sum", dist.group.WORLD).cos()

    @torch.compile(backend="aot_eager")
    def broken_up(tensor):
        tensor = tensor.sin()
        dist.all_reduce(tensor, async_op=True).wait()
        return tensor.cos()

    return broken_up(whole(torch.rand(7)))


def zero_three():
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    model = torch.nn.Linear(8, 8)
    zero = {"stage": 3, "reduce_bucket_size": 1000, "stage3_param_persistence_threshold": 0}
    config = {"train_micro_batch_size_per_gpu": 2, "zero_optimization": zero}
    optimizer = torch.optim.AdamW(model.parameters())
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    for _ in range(3):
        loss = engine(torch.ones(2, 8) * (rank + 1)).square().mean()
        engine.backward(loss)
        engine.step()
    return loss


if "graphed" in sys.argv:  # There is no GPU here to capture on.
    torch.cuda.CUDAGraph.capture_begin = torch.cuda.CUDAGraph.capture_end = lambda graph: None
dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(0)
for name in sys.argv[1:]:
    result = globals()[name]().tolist()
    os.write(1, f"result {rank} {name} {result}\n".encode())
dist.barrier()
os.write(1, b"finished\n")
sys.stdin.read()
dist.destroy_process_group()
