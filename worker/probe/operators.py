"""Where the probe reaches into torch's dispatcher and compiler, by their private names.

Most collectives are caught in the dispatcher, because DDP's reducer and functional collectives
never pass through Python. Torch has no public hook there.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch._subclasses.fake_tensor import is_fake

NAMES = {
    "allreduce_": "all_reduce",
    "allreduce_coalesced_": "all_reduce_coalesced",
    "allgather_": "all_gather",
    "allgather_coalesced_": "all_gather_coalesced",
    "allgather_into_tensor_coalesced_": "all_gather_into_tensor_coalesced",
    "reduce_scatter_": "reduce_scatter",
    "reduce_scatter_tensor_coalesced_": "reduce_scatter_tensor_coalesced",
    "alltoall_": "all_to_all",
    "alltoall_base_": "all_to_all_single",
    "broadcast_": "broadcast",
    "reduce_": "reduce",
    "gather_": "gather",
    "scatter_": "scatter",
    "barrier": "barrier",
    "monitored_barrier_": "monitored_barrier",
}
SHARDING_METHODS = {
    "_allgather_base": "all_gather_into_tensor",
    "all_gather_single": "all_gather_into_tensor",
    "_reduce_scatter_base": "reduce_scatter_tensor",
    "reduce_scatter_single": "reduce_scatter_tensor",
}
"""FSDP and ZeRO call these for every layer, from Python, where a hook costs half as much."""

Proceed = Callable[..., Any]

_native: Any = torch._C
unbox_group = _native._distributed_c10d.ProcessGroup.unbox
resolve_group = _native._distributed_c10d._resolve_process_group
unbox_work = _native._distributed_c10d.Work.unbox
Future = _native.Future
backward_pass = _native._current_graph_task_id
after_backward = torch.autograd.Variable._execution_engine.queue_callback
_BELOW_HOOK = _native._dispatch_keyset_full_after(_native.DispatchKey.BackendSelect)
_libraries: dict[str, Any] = {}  # A library's hooks last as long as it does.


class Collective(NamedTuple):
    """An operator, and where its arguments are. The outputs come first."""

    name: str
    operator: Any
    group_at: int
    inputs_at: int
    root_at: int | None


def collectives() -> list[Collective]:
    found = []
    for key, name in NAMES.items():
        operator = getattr(torch.ops.c10d, key).default
        arguments = [argument.name for argument in operator._schema.arguments]
        group_at = arguments.index("process_group")
        root_at = arguments.index("root_rank") if "root_rank" in arguments else None
        found.append(Collective(name, operator, group_at, group_at - 1, root_at))
    return found


def functional_wait() -> Any:
    return torch.ops._c10d_functional.wait_tensor.default


def functional_gather() -> Any:
    """The one operator that gathers into a tensor from C++, for compiled code. None before 2.4."""
    gather = getattr(torch.ops._c10d_functional, "all_gather_into_tensor_out", None)
    return gather and gather.default


def group_name(group: Any) -> Any:
    """Functional collectives take a group, or its name."""
    return getattr(group, "group_name", group)


def is_traced(tensor: Any) -> bool:
    """Whether it only has a shape, so that no call on it is really made."""
    return bool(tensor.is_meta or (type(tensor) is not torch.Tensor and is_fake(tensor)))


def functional_transfers() -> list[Any]:
    """The sends and receives of compiled code. Only the newest torch has them."""
    functional = torch.ops._c10d_functional
    names = ("isend", "irecv", "batch_p2p_ops")
    return [getattr(functional, name).default for name in names if hasattr(functional, name)]


def intercept(operator: Any, around: Callable[..., Any]) -> None:
    """Have `around(proceed, args)` run for each use of the operator on real tensors."""
    redispatch = operator.redispatch

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        return around(functools.partial(redispatch, keys & _BELOW_HOOK, **kwargs), args)

    if operator.namespace not in _libraries:
        _libraries[operator.namespace] = torch.library.Library(operator.namespace, "IMPL")
    library = _libraries[operator.namespace]
    library.impl(operator, hidden_from_compiler(kernel), "BackendSelect", with_keyset=True)


def patch(owner: Any, name: str, around: Callable[[Proceed, Any], Any]) -> None:
    """Have `around(proceed, args)` run for each call of a method."""
    original = getattr(owner, name)

    def method(*args: Any, **kwargs: Any) -> Any:
        if kwargs:
            return around(lambda *_: original(*args, **kwargs), (*args, *kwargs.values()))
        return around(original, args)

    method.__name__, method.__doc__ = name, original.__doc__
    setattr(owner, name, hidden_from_compiler(method))


def hidden_from_compiler(function: Any) -> Any:
    """Keep torch.compile from tracing a hook, or anything that the hook calls."""
    frames = _native._dynamo.eval_frame
    if hasattr(frames, "set_code_exec_strategy"):
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    else:
        function = _with_compiler_off(function, frames)
    function._torchdynamo_disable = True
    return function


def _with_compiler_off(function: Any, frames: Any) -> Any:
    """Before torch 2.7, a function can be skipped, but not what it calls."""

    def hidden(*args: Any, **kwargs: Any) -> Any:
        compiler = frames.set_eval_frame(None)
        try:
            return function(*args, **kwargs)
        finally:
            frames.set_eval_frame(compiler)

    frames.skip_code(hidden.__code__)
    return functools.update_wrapper(hidden, function)


def storage_id(tensor: Any) -> int | None:
    """What ties a functional collective's result to its wait. Sparse tensors have none."""
    return tensor.untyped_storage()._cdata if tensor.layout is torch.strided else None


def source_rank(work: Any) -> int:
    return int(work._source_rank())
