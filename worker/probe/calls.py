"""Records each collective, send and receive, and each wait for one."""

from __future__ import annotations

import functools
from collections.abc import Callable
from threading import get_ident
from typing import Any
from weakref import ref

import torch.distributed as dist

from . import operators
from .groups import Group, Groups
from .layout import BATCHED, ON_DEVICE
from .rank import Rank
from .ring import Call

MAX_UNAWAITED = 4096
REFUSALS = (RuntimeError, ValueError, TypeError, NotImplementedError)
"""What torch raises for wrong arguments. Its failures to communicate have subclasses."""

Proceed = Callable[..., Any]


class CallHooks:
    """Each hook calls `proceed(*args)` once, whatever goes wrong in the recording around it."""

    def __init__(self, rank: Rank, groups: Groups) -> None:
        self._rank = rank
        self._ring = rank.ring
        self._groups = groups
        # By Work or future. An entry pops itself: a WeakKeyDictionary costs three calls more.
        self._awaitable: dict[ref[Any], list[Call]] = {}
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
        for method, op in (("send", "send"), ("recv", "recv"), ("recv_anysource", "recv")):
            around = functools.partial(self._transfer, rank.name(op), method == op)
            _patch(dist.ProcessGroup, method, around)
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
            self._give_up(error)
            return None

    def _give_up(self, error: Exception) -> None:
        own = type(error).__module__ in ("builtins", "struct")
        if not own or isinstance(error, TimeoutError):
            raise error  # From a signal handler of the script, which must get it.
        self._rank.turn_off(f"it failed to record a call ({error!r})")

    def _issue(self, call: Call, proceed: Proceed, args: Any, waits: bool = False) -> Any:
        """`waits` is for a call that waits for the others itself, and so may raise once made."""
        try:
            result = proceed(*args)
        except BaseException as error:
            refused = type(error) in REFUSALS and not waits
            (self._ring.retract if refused else self._ring.release)(call)
            raise
        self._ring.release(call)
        return result

    def _collective(self, collective: operators.Collective, proceed: Proceed, args: Any) -> Any:
        call = self._safely(self._begin_collective, collective, args)
        if call is None:
            return proceed(*args)
        result = self._issue(call, proceed, args, waits=collective.name == "monitored_barrier")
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
        self._handed_over[get_ident()] = work
        for tensor in _flatten(outputs):
            if (storage := operators.storage_id(tensor)) is not None:
                self._by_storage[storage] = call
        if len(self._by_storage) > MAX_UNAWAITED:
            self._by_storage = dict(list(self._by_storage.items())[-MAX_UNAWAITED // 2 :])

    def _transfer(self, op: int, has_peer: bool, proceed: Proceed, args: Any) -> Any:
        """The most frequent hook, so it does without the detour through `_safely`."""
        call = None
        try:
            if self._rank.recording:
                call = self._begin_transfer(op, has_peer, args)
        except Exception as error:
            self._give_up(error)
        if call is None:
            return proceed(*args)
        work = self._issue(call, proceed, args)
        try:
            self._issued(call, work)
        except Exception as error:
            self._give_up(error)
        return work

    def _begin_transfer(self, op: int, has_peer: bool, args: Any) -> Call | None:
        group, tensor = self._find(args[0]), args[1][0]
        if group is None or tensor.is_meta:
            return None
        rank, numel = self._rank, tensor.numel()
        peer = _global(group, args[2]) if has_peer else -1
        flags = _flags(group, tensor)
        tag = 0 if flags & ON_DEVICE else args[-1]  # NCCL ignores tags.
        channel = (group.number, op, peer, tag)
        call = rank.begin(channel, op, peer, (numel, numel, rank.name(tensor.dtype)), flags)
        if not has_peer:
            self._sourceless[call] = group
        return call

    def _issued(self, call: Call, work: Any) -> None:
        if self._batches and (batch := self._batches.get(call.channel[0])) is not None:
            self._ring.add_flag(call, BATCHED)
            batch.append(call)
        elif work is None:  # It was synchronous: complete on gloo, queued on NCCL.
            self._ring.finish(call)
        else:
            self._awaitable[ref(work, self._awaitable.pop)] = [call]

    def _start_batch(self, proceed: Proceed, args: Any) -> Any:
        result = proceed(*args)
        if group := self._safely(self._find, args[0]):
            self._batches[group.number] = []
        return result

    def _end_batch(self, proceed: Proceed, args: Any) -> Any:
        """NCCL launches a batch's calls only now, and gives one Work for all of them."""
        group = self._safely(self._find, args[0])
        calls = self._batches.pop(group.number, []) if group else []
        work = self._await(calls, proceed, args, complete=False)
        if work is None:
            for call in calls:
                self._ring.finish(call)
        elif calls:
            self._awaitable[ref(work, self._awaitable.pop)] = calls
        return work

    def _derive(self, proceed: Proceed, args: Any) -> Any:
        """A wait for a Work's future, or for one chained to that, is a wait for its calls."""
        future = proceed(*args)
        if calls := self._calls_of(args[0]):
            self._safely(self._share, future, calls)
        return future

    def _share(self, future: Any, calls: list[Call]) -> None:
        self._awaitable.setdefault(ref(future, self._awaitable.pop), calls)

    def _calls_of(self, awaitable: Any) -> list[Call] | None:
        try:
            return self._awaitable.get(ref(awaitable)) if self._rank.recording else None
        except TypeError:  # A subclass that cannot be hashed, which no call has returned.
            return None

    def _wait(self, proceed: Proceed, args: Any) -> Any:
        calls = self._calls_of(args[0])
        if not calls:
            return proceed(*args)
        if self._handed_over:
            self._handed_over.pop(get_ident(), None)
        result = self._await(calls, proceed, args)
        if self._sourceless and isinstance(args[0], dist.Work):
            self._safely(self._name_source, calls[0], args[0])
        return result

    def _name_source(self, call: Call, work: Any) -> None:
        if group := self._sourceless.pop(call, None):
            self._ring.name_source(call, group.ranks[operators.source_rank(work)])

    def _wait_for_tensor(self, proceed: Proceed, args: Any) -> Any:
        call = self._by_storage.pop(self._safely(operators.storage_id, args[0]), None)
        if call is None:
            return proceed(*args)
        self._handed_over.pop(get_ident(), None)
        return self._await([call], proceed, args)

    def _await(self, calls: list[Call], proceed: Proceed, args: Any, complete: bool = True) -> Any:
        ring, finished = self._ring, False
        for call in calls:
            ring.block(call)
        try:
            result = proceed(*args)
            finished = complete
            return result
        finally:
            for call in calls:
                if finished:
                    ring.finish(call)
                else:
                    ring.release(call)

    def _find(self, process_group: Any) -> Group | None:
        group = self._groups.find(process_group)
        if group is None:
            self._ring.advance()
        return group


def _patch(owner: Any, name: str, around: Callable[[Proceed, Any], Any]) -> None:
    """Have `around(proceed, args)` run for each call of a method."""
    original = getattr(owner, name)

    def method(*args: Any, **kwargs: Any) -> Any:
        if kwargs:
            return around(lambda *_: original(*args, **kwargs), (*args, *kwargs.values()))
        return around(original, args)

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
