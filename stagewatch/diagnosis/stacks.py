"""Groups the stacks of all threads and child processes for a report."""

import re
from collections.abc import Container, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from stagewatch.report.model import StackFrame, StackGroup

from . import frames as stack
from .activity import is_idle_loader_worker, is_loader_worker
from .evidence import Frame, Process, Thread
from .job import Job, Rank, newest_threads

_NUMBERING = re.compile(r"[-_]\d+")


@dataclass
class _Group:
    thread: Thread
    label: str | None
    culprit: bool
    idle: bool
    may_have_device: bool
    ranks: set[int] = field(default_factory=set)
    processes: dict[int, int | None] = field(default_factory=dict)


def group_stacks(job: Job, culprits: Container[Rank]) -> list[StackGroup]:
    """Culprits first, then main threads by how many share a stack, and idle threads last."""
    groups: dict[Hashable, _Group] = {}
    for rank in job.ranks:
        blamed = rank in culprits
        for process, thread, label, idle in _threads(rank, blamed):
            key = label, blamed and not idle, stack.outline(thread.frames)
            if key not in groups:
                groups[key] = _Group(thread, label, key[1], idle, rank.may_have_device)
            groups[key].ranks.add(rank.number)
            groups[key].processes[id(process)] = process.pid
    ordered = sorted(
        groups.values(),
        key=lambda g: (g.idle, not g.culprit, g.label != "MainThread", -len(g.processes)),
    )
    return [_reported(group) for group in ordered]


def _threads(rank: Rank, blamed: bool) -> Iterator[tuple[Process, Thread, str | None, bool]]:
    """Each thread with its process, its label, and whether it is idle."""
    if rank.condition == "lost":
        return
    own = rank.evidence.process
    for process in (own, *rank.evidence.children):
        for thread in (blamed and process.native_sample) or newest_threads(process):
            if not thread.frames:
                continue
            idle = stack.is_passive(thread)
            label = "MainThread" if thread.main else thread.name and _NUMBERING.sub("", thread.name)
            if process is not own:
                kind = "loader worker" if is_loader_worker(process) else "child process"
                label = kind if thread.main or not label else f"{kind}, {label}"
                idle = idle or is_idle_loader_worker(process)
            yield process, thread, label, idle


def _reported(group: _Group) -> StackGroup:
    frames = group.thread.frames
    waits = group.may_have_device and stack.waits_for_device(frames)
    return StackGroup(
        ranks=sorted(group.ranks - {-1}),
        pids=sorted({pid for pid in group.processes.values() if pid is not None}),
        count=len(group.processes),
        thread=group.label,
        culprit=group.culprit,
        idle=group.idle,
        # Locals belong to one process, so they would mislead in a larger group.
        frames=_frames(frames, waits, with_locals=len(group.processes) == 1),
    )


def _frames(frames: Sequence[Frame], waits_for_device: bool, with_locals: bool) -> list[StackFrame]:
    executing = stack.innermost(frames)
    return [
        StackFrame(
            function=frame.function,
            file=frame.file,
            line=frame.line,
            source=frame.source,
            kind=_kind(frame),
            device_wait=waits_for_device and frame is executing,
            locals=frame.locals if with_locals else None,
        )
        for frame in frames
    ]


def _kind(frame: Frame) -> Literal["user", "library", "native"]:
    if frame.native:
        return "native"
    return "user" if stack.is_user(frame) else "library"
