"""Follows a rank as it joins, makes and leaves process groups."""

from __future__ import annotations

import functools
import inspect
import os
from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from .layout import OWNER_VARIABLE

if TYPE_CHECKING:
    from .calls import CallHooks
    from .rank import Rank
    from .ring import Call, Channel


class Group(NamedTuple):
    number: int
    ranks: list[int]
    only_gloo: bool
    on_cpu: Group | None = None
    """With `cpu:gloo,cuda:nccl`, the calls on the CPU keep an order of their own: a thread that
    saves a checkpoint makes them between the main thread's, at other points on each rank."""

    @property
    def collectives(self) -> Channel:
        return (self.number, -1, -1, 0)


class Groups:
    """The groups of one rank, by torch's names for them."""

    def __init__(self, c10d: Any, rank: Rank) -> None:
        self._c10d = c10d
        self._rank = rank
        self._known: dict[str, Group] = {}
        self._reuses: Counter[str] = Counter()
        self._miscounted: set[int] = set()
        self._lives = 1

    def find(self, process_group: Any) -> Group | None:
        """None for a group that torch.distributed does not list, or that only pretends."""
        name = process_group.group_name
        if name not in self._known:
            try:
                ranks = self._c10d.get_process_group_ranks(process_group)
                backend = str(self._c10d.get_backend(process_group))
            except (KeyError, ValueError, RuntimeError):
                return None
            if backend == "fake":
                return None
            self.add(name, ranks, backend, None)
        return self._known[name]

    def add(self, name: str, ranks: list[int], backend: str, timeout: float | None) -> Group:
        # Torch numbers its groups from 0 again after destroy_process_group.
        label = name if self._lives == 1 else f"{name}#{self._lives}"
        if name in self._known:  # A name made from the members returns with them.
            self._reuses[name] += 1
            label = f"{name}#{self._lives}.{self._reuses[name]}"
        note = functools.partial(self._rank.note, "group", ranks=ranks, timeout=timeout)
        on_cpu = None
        if "cpu:gloo" in backend and "," in backend:
            on_cpu = Group(note(name=f"{label}#cpu", backend="gloo"), ranks, True)
        number = note(name=label, backend=backend)
        self._known[name] = Group(number, ranks, backend == "gloo", on_cpu)
        return self._known[name]

    def miss_call(self, name: str) -> None:
        """The group has a call that is not counted, so its numbers may differ between ranks."""
        self._rank.ring.advance()
        group = self._known.get(name)
        if group and group.number not in self._miscounted:
            self._miscounted.add(group.number)
            self._rank.note("miscounted", group=group.number)

    def forget(self) -> None:
        self._known.clear()
        self._reuses.clear()
        self._lives += 1


def hook_groups(c10d: Any, current_rank: Callable[..., Rank | None]) -> None:
    """Runs as torch.distributed is imported, before anyone has taken its functions by name."""
    hooks = _GroupHooks(c10d, current_rank)
    for name, around in (
        ("init_process_group", hooks.join),
        ("destroy_process_group", hooks.leave),
        # Private, but only it is told the name. A group made without it is found at its first call.
        ("_new_process_group_helper", hooks.create),
    ):
        if hasattr(c10d, name):
            setattr(c10d, name, _wrap(getattr(c10d, name), around))


def _wrap(function: Callable[..., Any], around: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        try:
            named = inspect.signature(function).bind_partial(*args, **kwargs).arguments
        except (TypeError, ValueError):
            named = {}
        return around(functools.partial(function, *args, **kwargs), named)

    return wrapper


class _GroupHooks:
    def __init__(self, c10d: Any, current_rank: Callable[..., Rank | None]) -> None:
        self._c10d = c10d
        self._current_rank = current_rank
        self._hooked: tuple[Rank, Groups, CallHooks] | None = None

    def join(self, call: Callable[[], Any], named: dict[str, Any]) -> Any:
        rank = self._current_rank(joining=True)
        if rank is None or self._c10d.is_initialized():
            return call()
        os.environ[OWNER_VARIABLE] = "joined"
        for field in ("rank", "world_size"):
            given = named.get(field, -1)
            if isinstance(given, int) and given >= 0:
                rank.ring.set(field, given)
        self._hook_calls(rank)
        rank.set_joined("joining")
        try:
            result = call()
        except BaseException:
            rank.set_joined("no")
            raise
        rank.ring.set("rank", self._c10d.get_rank())
        rank.ring.set("world_size", self._c10d.get_world_size())
        rank.set_joined("yes")
        return result

    def leave(self, call: Callable[[], Any], named: dict[str, Any]) -> Any:
        world = self._c10d.GroupMember.WORLD
        rank = self._current_rank()
        if rank is None or world is None or named.get("group") not in (None, world):
            return call()
        rank.set_joined("left")
        os.environ.pop(OWNER_VARIABLE, None)  # It may go on to launch a job of its own.
        if self._hooked:
            self._hooked[1].forget()
            self._hooked[2].drop_works()
        return call()

    def create(self, call: Callable[[], Any], named: dict[str, Any]) -> Any:
        if self._hooked is None or not self._hooked[0].recording:
            return call()
        rank, groups, _ = self._hooked
        try:
            creation = self._begin_creation(rank, groups, named)
        except Exception as error:
            rank.turn_off(f"it does not understand how this torch makes groups ({error!r})")
            creation = None
        try:
            return call()
        finally:
            if creation:
                rank.ring.finish(creation)

    def _begin_creation(self, rank: Rank, groups: Groups, named: dict[str, Any]) -> Call | None:
        """A subgroup's members wait for each other, so making one is its first collective."""
        members, backend = list(named["global_ranks_in_group"]), str(named["backend"])
        if backend == "fake" or (members and self._c10d.get_rank() not in members):
            return None
        ranks = members or list(range(named["group_size"]))
        if not ranks:  # MPI tells the size only later.
            return None
        timeout = named.get("timeout")
        group = groups.add(named["group_name"], ranks, backend, timeout and timeout.total_seconds())
        if not members:
            return None
        return rank.begin(group.collectives, rank.name("new_group"), -1, (-1, -1, -1), 0)

    def _hook_calls(self, rank: Rank) -> None:
        if self._hooked is not None:
            return
        import torch

        try:
            from .calls import CallHooks
            from .unseen import hook_unseen

            groups = Groups(self._c10d, rank)
            self._hooked = (rank, groups, CallHooks(rank, groups))
            hook_unseen(rank, groups)
        except Exception as error:
            version = getattr(torch, "__version__", "of this job")
            rank.turn_off(f"it does not understand torch {version} ({error!r})")
