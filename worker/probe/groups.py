"""A rank's process groups."""

from __future__ import annotations

import functools
import sys
from collections import Counter
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .rank import Rank
    from .ring import Channel


class Group:
    __slots__ = ("collectives", "number", "on_cpu", "one_communicator", "only_gloo", "ranks")

    def __init__(self, number: int, ranks: list[int], only_gloo: bool) -> None:
        self.number = number
        self.ranks = ranks
        self.only_gloo = only_gloo
        self.collectives: Channel = (number, -1, -1, 0)
        self.on_cpu: Group | None = None
        """With `cpu:gloo,cuda:nccl`, the calls on the CPU keep an order of their own: a thread
        that saves a checkpoint makes them among the main thread's, at other points on each rank."""
        self.one_communicator = False
        """Its plain sends and receives do not get a communicator for each pair of ranks."""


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
            self.add(name, ranks, backend, None, getattr(process_group, "bound_device_id", None))
        return self._known[name]

    def add(
        self, name: str, ranks: list[int], backend: str, timeout: float | None, device: Any = None
    ) -> Group:
        """With a device, NCCL builds the group's communicator at once, and not at its first use."""
        # Torch numbers its groups from 0 again after destroy_process_group.
        label = name if self._lives == 1 else f"{name}#{self._lives}"
        if name in self._known:  # A name made from the members returns with them.
            self._reuses[name] += 1
            label = f"{name}#{self._lives}.{self._reuses[name]}"
        note = functools.partial(self._rank.note, "group", ranks=ranks, timeout=timeout)
        on_cpu = None
        if "cpu:gloo" in backend and "," in backend:
            on_cpu = Group(note(name=f"{label}#cpu", backend="gloo"), ranks, True)
        eager = device is not None
        one = eager and sys.modules["torch"].__version__ >= (2, 8)
        number = note(name=label, backend=backend, eager=eager, one_communicator=one)
        group = self._known[name] = Group(number, ranks, backend == "gloo")
        group.on_cpu, group.one_communicator = on_cpu, one
        return group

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
