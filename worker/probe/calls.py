"""Records each collective, send and receive."""

from __future__ import annotations

import functools
from collections.abc import Callable
from threading import get_ident
from typing import Any

import torch.distributed as dist

from . import operators
from .backward import BackwardWaits
from .groups import Group, Groups
from .layout import BATCH_TAG, BATCHED, ON_DEVICE, OPENS_BATCH
from .operators import Proceed
from .rank import Rank
from .ring import Call
from .splits import splits_of
from .waits import WaitHooks

REFUSALS = (RuntimeError, ValueError, TypeError, NotImplementedError)
"""What torch raises for wrong arguments. Its failures to communicate have subclasses."""


class CallHooks:
    """Each hook calls `proceed(*args)` once, whatever goes wrong in the recording around it."""

    def __init__(self, rank: Rank, groups: Groups) -> None:
        self._rank = rank
        self._ring = rank.ring
        self._groups = groups
        self._waits = WaitHooks(rank)
        self._backward = BackwardWaits(rank)
        self._batches: dict[int, list[Call]] = {}
        for collective in operators.collectives():
            around = functools.partial(self._collective, collective)
            operators.intercept(collective.operator, around)
        if gather := operators.functional_gather():
            operators.intercept(gather, self._functional_gather)
        for method, op in operators.SHARDING_METHODS.items():
            if hasattr(dist.ProcessGroup, method):
                self._hook_method(method, self._begin_sharding, op)
        # Sends and receives start in Python too, unless they are compiled.
        self._hook_method("send", self._begin_transfer, "send")
        self._hook_method("recv", self._begin_transfer, "recv")
        self._hook_method("recv_anysource", self._begin_transfer, "recv")
        # Private, but the only sign of where a batch of calls begins and ends.
        operators.patch(dist.ProcessGroup, "_start_coalescing", self._start_batch)
        operators.patch(dist.ProcessGroup, "_end_coalescing", self._end_batch)

    def drop_works(self) -> None:
        self._waits.handed_over.clear()

    def _issue(self, call: Call, proceed: Proceed, args: Any, waits: bool = False) -> Any:
        """`waits` is for a call that waits for the others itself, and so may raise once made."""
        try:
            result = proceed(*args)
        except BaseException as error:
            refused = type(error) in REFUSALS and not waits
            (self._ring.retract if refused else self._ring.fail)(call)
            raise
        self._ring.release(call)
        return result

    def _collective(self, collective: operators.Collective, proceed: Proceed, args: Any) -> Any:
        call = self._rank.safely(self._begin_collective, collective, args)
        if call is None:
            return proceed(*args)
        result = self._issue(call, proceed, args, waits=collective.name == "monitored_barrier")
        self._rank.safely(self._issued_collective, call, args[0], result)
        return result

    def _begin_collective(self, collective: operators.Collective, args: Any) -> Call | None:
        self._waits.handed_over.pop(get_ident(), None)
        outputs, inputs = _flatten(args[0]), _flatten(args[collective.inputs_at])
        tensor = (inputs or outputs)[0]
        group = self._group_for(operators.unbox_group(args[collective.group_at]), tensor)
        if group is None:
            return None
        rank = self._rank
        sizes = (-1, -1, -1)
        if not (collective.name.endswith("barrier") or tensor.is_sparse):
            sizes = (_numel(inputs), _numel(outputs), rank.name(tensor.dtype))
        root = -1 if collective.root_at is None else _global(group, args[collective.root_at])
        op = rank.name(collective.name)
        if collective.name == "all_reduce":
            self._backward.note_call()
        call = rank.begin(group.collectives, op, root, sizes, self._flags(group, tensor))
        if collective.name.startswith("all_to_all") and (own := splits_of(args, len(group.ranks))):
            self._ring.splits.add(group.number, call.seq, own)
        return call

    def _issued_collective(self, call: Call, outputs: Any, result: Any) -> None:
        boxed = result[-1] if isinstance(result, tuple) else result
        work = None if boxed is None else operators.unbox_work(boxed)
        self._issued(call, work)
        if work is not None:
            self._waits.expect_outputs(call, work, _flatten(outputs))

    def _functional_gather(self, proceed: Any, args: Any) -> Any:
        rank, output = self._rank, proceed.keywords["out"]
        call = rank.safely(self._begin_functional_gather, output, args)
        if call is None:
            return proceed(*args)
        result = self._issue(call, proceed, args)
        rank.safely(self._waits.expect_outputs, call, None, [output])
        return result

    def _begin_functional_gather(self, output: Any, args: Any) -> Call | None:
        op = self._rank.name("all_gather_into_tensor")
        process_group = operators.resolve_group(operators.group_name(args[2]))
        return self._begin_sharding(op, (process_group, output, args[0]))

    def _hook_method(self, method: str, begin: Callable[[int, Any], Call | None], op: str) -> None:
        """The most frequent hooks, so they do without the detour through `safely`."""
        rank, number = self._rank, self._rank.name(op)

        def around(proceed: Proceed, args: Any) -> Any:
            try:
                call = begin(number, args) if rank.recording else None
            except Exception as error:
                rank.give_up(error)
                call = None
            if call is None:
                return proceed(*args)
            work = self._issue(call, proceed, args)
            try:
                self._issued(call, work)
            except Exception as error:
                rank.give_up(error)
            return work

        operators.patch(dist.ProcessGroup, method, around)

    def _begin_sharding(self, op: int, args: Any) -> Call | None:
        if self._waits.handed_over:
            self._waits.handed_over.pop(get_ident(), None)
        process_group, output, tensor = args[:3]
        if (group := self._group_for(process_group, tensor)) is None:
            return None
        sizes = (tensor.numel(), output.numel(), self._rank.name(tensor.dtype))
        return self._rank.begin(group.collectives, op, -1, sizes, self._flags(group, tensor))

    def _begin_transfer(self, op: int, args: Any) -> Call | None:
        """The arguments are the group, the tensors, the peer unless it may be any, and the tag."""
        tensor, has_peer = args[1][0], len(args) > 3
        if (group := self._group_for(args[0], tensor)) is None:
            return None
        rank, numel = self._rank, tensor.numel()
        peer = _global(group, args[2]) if has_peer else -1
        flags, tag = self._flags(group, tensor), args[-1]
        if flags & ON_DEVICE:
            tag = BATCH_TAG if flags & BATCHED and not group.one_communicator else 0
        channel = (group.number, op, peer, tag)
        call = rank.begin(channel, op, peer, (numel, numel, rank.name(tensor.dtype)), flags)
        if not has_peer:
            self._waits.expect_source(call, group.ranks)
        return call

    def _flags(self, group: Group, tensor: Any) -> int:
        flags = ON_DEVICE if _on_device(group, tensor) else 0
        if self._batches and (batch := self._batches.get(group.number)) is not None:
            flags |= BATCHED if batch else BATCHED | OPENS_BATCH
        return flags

    def _issued(self, call: Call, work: Any) -> None:
        if self._batches and (batch := self._batches.get(call.channel[0])) is not None:
            batch.append(call)
        elif work is None:  # It was synchronous: complete on gloo, queued on NCCL.
            self._ring.finish(call)
        else:
            self._waits.expect(work, [call])

    def _start_batch(self, proceed: Proceed, args: Any) -> Any:
        result = proceed(*args)
        if group := self._rank.safely(self._groups.find, args[0]):
            self._batches[group.number] = []
        return result

    def _end_batch(self, proceed: Proceed, args: Any) -> Any:
        """NCCL launches a batch's calls only now, and gives one Work for all of them."""
        group = self._rank.safely(self._groups.find, args[0])
        calls = self._batches.pop(group.number, []) if group else []
        work = self._waits.during(calls, proceed, args, complete=False)
        if work is None:
            for call in calls:
                self._ring.finish(call)
        elif calls:
            self._waits.expect(work, calls)
        return work

    def _group_for(self, process_group: Any, tensor: Any) -> Group | None:
        """None for a call that is not to be counted."""
        if operators.is_traced(tensor):
            return None
        group = self._groups.find(process_group)
        if group is None:
            self._ring.advance()
            return None
        if self._rank.captures:  # The call will run with each replay of a graph, and not now.
            self._groups.miss_call(process_group.group_name)
            return None
        return group.on_cpu if group.on_cpu and tensor.is_cpu else group


def _flatten(tensors: Any) -> list[Any]:
    if not isinstance(tensors, list):
        return [tensors]
    if tensors and isinstance(tensors[0], list):
        return [tensor for part in tensors for tensor in part]
    return tensors


def _numel(tensors: list[Any]) -> int:
    """-1 for what a rank other than the root does not pass."""
    if len(tensors) == 1:
        return int(tensors[0].numel())
    return sum(tensor.numel() for tensor in tensors) if tensors else -1


def _global(group: Group, member: int) -> int:
    return group.ranks[member] if 0 <= member < len(group.ranks) else -1


def _on_device(group: Group, tensor: Any) -> bool:
    return not (group.only_gloo or tensor.is_cpu)
