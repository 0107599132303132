"""Records each collective, send and receive, and each wait for one."""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from . import operators
from .groups import Group, Groups
from .layout import BATCHED, ON_DEVICE
from .rank import Rank
from .ring import Call

MAX_UNAWAITED = 4096

Proceed = Callable[[], Any]


class CallHooks:
    """Each hook calls `proceed` exactly once, whatever goes wrong in the recording around it."""

    def __init__(self, rank: Rank, groups: Groups) -> None:
        self._rank = rank
        self._ring = rank.ring
        self._groups = groups
        self._awaitable: weakref.WeakKeyDictionary[Any, list[Call]] = weakref.WeakKeyDictionary()
        self._sourceless: dict[Call, Group] = {}
        self._by_storage: dict[int, Call] = {}
        self._batches: dict[int, list[Call]] = {}
        # By thread. A Work's Python object must live until the caller has it, or the caller
        # gets another one. It holds tensors, so it is dropped as early as can be.
        self._handed_over: dict[int, Any] = {}
        for collective in operators.collectives():
            around = functools.partial(self._collective, collective)
            operators.intercept(collective.operator, around)
        operators.intercept(operators.functional_wait(), self._wait_for_tensor)
        # Sends and receives always start in Python, where a hook costs less.
        _patch(dist.ProcessGroup, "send", functools.partial(self._transfer, "send", True))
        _patch(dist.ProcessGroup, "recv", functools.partial(self._transfer, "recv", True))
        _patch(
            dist.ProcessGroup, "recv_anysource", functools.partial(self._transfer, "recv", False)
        )
        # Private, but the only sign of where a batch of calls begins and ends.
        _patch(dist.ProcessGroup, "_start_coalescing", self._start_batch)
        _patch(dist.ProcessGroup, "_end_coalescing", self._end_batch)
        _patch(dist.Work, "wait", self._wait)
        _patch(dist.Work, "get_future", self._derive)
        _patch(operators.Future, "then", self._derive)
        _patch(operators.Future, "wait", self._wait)

    def drop_works(self) -> None:
        self._handed_over.clear()

    def _safely(self, record: Callable[..., Any], *args: Any) -> Any:
        if not self._rank.recording:
            return None
        try:
            return record(*args)
        except Exception as error:
            if type(error).__module__ != "builtins" or isinstance(error, TimeoutError):
                raise  # From a signal handler of the script, which must get it.
            self._rank.turn_off(f"it failed to record a call ({error!r})")
            return None

    def _issue(self, call: Call | None, proceed: Proceed) -> Any:
        try:
            return proceed()
        except BaseException:
            if call:
                self._ring.release(call)
            raise

    def _collective(self, collective: operators.Collective, proceed: Proceed, args: Any) -> Any:
        call = self._safely(self._begin_collective, collective, args)
        result = self._issue(call, proceed)
        if call:
            self._safely(self._issued_collective, call, args[0], result)
        return result

    def _begin_collective(self, collective: operators.Collective, args: Any) -> Call | None:
        outputs, inputs = _flatten(args[0]), _flatten(args[collective.inputs_at])
        tensor = (inputs or outputs)[0]
        if tensor.is_meta:  # The compiler is tracing.
            return None
        group = self._find(operators.unbox_group(args[collective.group_at]))
        if group is None:
            return None
        rank = self._rank
        sizes = (-1, -1, -1)
        if not (collective.name.endswith("barrier") or tensor.is_sparse):
            sizes = (_numel(inputs), _numel(outputs), rank.name(tensor.dtype))
        root = -1 if collective.root_at is None else _global(group, args[collective.root_at])
        op = rank.name(collective.name)
        return rank.begin(group.collectives, op, root, sizes, _flags(group, tensor))

    def _issued_collective(self, call: Call, outputs: Any, result: Any) -> None:
        boxed = result[-1] if isinstance(result, tuple) else result
        work = None if boxed is None else operators.unbox_work(boxed)
        self._issued(call, work)
        if work is None:
            return
        self._handed_over[threading.get_ident()] = work
        for tensor in _flatten(outputs):
            if (storage := operators.storage_id(tensor)) is not None:
                self._by_storage[storage] = call
        if len(self._by_storage) > MAX_UNAWAITED:
            self._by_storage = dict(list(self._by_storage.items())[-MAX_UNAWAITED // 2 :])

    def _transfer(self, op: str, has_peer: bool, proceed: Proceed, args: Any) -> Any:
        call = self._safely(self._begin_transfer, op, has_peer, args)
        work = self._issue(call, proceed)
        if call:
            self._safely(self._issued, call, work)
        return work

    def _begin_transfer(self, op: str, has_peer: bool, args: Any) -> Call | None:
        group, tensor = self._find(args[0]), args[1][0]
        if group is None or tensor.is_meta:
            return None
        rank, numel = self._rank, tensor.numel()
        peer = _global(group, args[2]) if has_peer else -1
        flags = _flags(group, tensor)
        tag = 0 if flags & ON_DEVICE else args[-1]  # NCCL ignores tags.
        channel = (group.number, rank.name(op), peer, tag)
        call = rank.begin(channel, channel[1], peer, (numel, numel, rank.name(tensor.dtype)), flags)
        if not has_peer:
            self._sourceless[call] = group
        return call

    def _issued(self, call: Call, work: Any) -> None:
        if (batch := self._batches.get(call.channel[0])) is not None:
            self._ring.release(call)
            self._ring.add_flag(call, BATCHED)
            batch.append(call)
        elif work is None:  # It was synchronous: complete on gloo, queued on NCCL.
            self._ring.finish(call)
        else:
            self._ring.release(call)
            self._awaitable[work] = [call]

    def _start_batch(self, proceed: Proceed, args: Any) -> Any:
        result = proceed()
        if group := self._safely(self._find, args[0]):
            self._batches[group.number] = []
        return result

    def _end_batch(self, proceed: Proceed, args: Any) -> Any:
        """NCCL launches a batch's calls only now, and gives one Work for all of them."""
        group = self._safely(self._find, args[0])
        calls = self._batches.pop(group.number, []) if group else []
        work = self._await(calls, proceed, complete=False)
        if work is None:
            for call in calls:
                self._ring.finish(call)
        elif calls:
            self._awaitable[work] = calls
        return work

    def _derive(self, proceed: Proceed, args: Any) -> Any:
        """A wait for a Work's future, or for one chained to that, is a wait for its calls."""
        future = proceed()
        if calls := self._safely(self._awaitable.get, args[0]):
            self._safely(self._awaitable.setdefault, future, calls)
        return future

    def _wait(self, proceed: Proceed, args: Any) -> Any:
        calls = self._safely(self._awaitable.get, args[0])
        if not calls:
            return proceed()
        self._handed_over.pop(threading.get_ident(), None)
        result = self._await(calls, proceed)
        if self._sourceless and isinstance(args[0], dist.Work):
            self._safely(self._name_source, calls[0], args[0])
        return result

    def _name_source(self, call: Call, work: Any) -> None:
        if group := self._sourceless.pop(call, None):
            self._ring.name_source(call, group.ranks[operators.source_rank(work)])

    def _wait_for_tensor(self, proceed: Proceed, args: Any) -> Any:
        call = self._by_storage.pop(self._safely(operators.storage_id, args[0]), None)
        if call is None:
            return proceed()
        self._handed_over.pop(threading.get_ident(), None)
        return self._await([call], proceed)

    def _await(self, calls: list[Call], proceed: Proceed, complete: bool = True) -> Any:
        for call in calls:
            self._ring.block(call)
        settle = self._ring.release
        try:
            result = proceed()
            if complete:
                settle = self._ring.finish
            return result
        finally:
            for call in calls:
                settle(call)

    def _find(self, process_group: Any) -> Group | None:
        group = self._groups.find(process_group)
        if group is None:
            self._ring.advance()
        return group


def _patch(owner: Any, name: str, around: Callable[[Proceed, Any], Any]) -> None:
    """Have `around(proceed, args)` run for each call of a method."""
    original = getattr(owner, name)

    def method(*args: Any, **kwargs: Any) -> Any:
        proceed = functools.partial(original, *args, **kwargs)
        return around(proceed, (*args, *kwargs.values()) if kwargs else args)

    method.__name__, method.__doc__ = name, original.__doc__
    setattr(owner, name, operators.hidden_from_compiler(method))


def _flatten(tensors: Any) -> list[Any]:
    if not isinstance(tensors, list):
        return [tensors]
    if tensors and isinstance(tensors[0], list):
        return [tensor for part in tensors for tensor in part]
    return tensors


def _numel(tensors: list[Any]) -> int:
    """-1 for what a rank other than the root does not pass."""
    return sum(tensor.numel() for tensor in tensors) if tensors else -1


def _global(group: Group, member: int) -> int:
    return group.ranks[member] if 0 <= member < len(group.ranks) else -1


def _flags(group: Group, tensor: Any) -> int:
    return 0 if group.only_gloo or tensor.is_cpu else ON_DEVICE
