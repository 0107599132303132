"""Flight Recorder's dumps, as JSON or pickles, turned into the histories that the probe records.

A dump does not say whose it is: torch ends the file's name with the rank. On gloo it lists no
group's members and no send or receive, and only `retired` shows that a call is over.
"""

import json
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import PurePosixPath
from typing import Annotated, Any

from pydantic import BaseModel, Field, ValidationError

from stagewatch.errors import StagewatchError

from ..blocking_calls import PASSING_SECONDS
from ..evidence import Call, Frame, Group, RankEvidence
from ..group_members import MAX_RANKS, compact
from ..job import channel_of, is_p2p
from ..matching import signature
from .dumps import DEEPEST_STACK
from .headings import rank_in, read_heading
from .operations import dtype_name, op_name
from .sources import NAMESAKE

_START = re.compile(
    r'\{\s{0,80}"(?:comm_lib_version|nccl_version|entries|version|nccl_comm_state|pg_config)"'
)
_LAST_NUMBER = re.compile(r"(?<!\d)(\d{1,5})(?:\.[a-z]{1,9}){0,3}$", re.IGNORECASE)
_NAME = re.compile(r"(?:(\w{1,20}):)?(\w{1,60})(?: \d{1,6} ?(?:->|<-) ?(\d{1,6}))?")
_Shapes = Annotated[list[Annotated[list[int], Field(max_length=64)]], Field(max_length=4096)]
MOST_ENTRIES = 20_000
KEPT_CALLS = 128


class _Entry(BaseModel):
    profiling_name: str
    process_group: tuple[str, str] | None = None
    pg_id: int = 0
    record_id: int = 0
    collective_seq_id: int | None = None
    seq_id: int = 0
    """Until torch 2.3."""
    p2p_seq_id: int = 0
    input_sizes: _Shapes = []
    output_sizes: _Shapes = []
    input_dtypes: Annotated[list[str], Field(max_length=4096)] = []
    state: str = ""
    retired: bool = False
    time_created_ns: int = Field(default=0, ge=0, lt=1 << 64)
    time_discovered_started_ns: int | None = None
    """Set only under TORCH_NCCL_ENABLE_TIMING."""
    frames: Any = None

    @property
    def group(self) -> str:
        return self.process_group[0] if self.process_group else str(self.pg_id)


class _Config(BaseModel):
    ranks: str | list[int] = ""


class _Dump(BaseModel):
    entries: list[Any] = []
    pg_config: dict[str, _Config] = {}


def is_dump(data: object) -> bool:
    return isinstance(data, dict) and "version" in data and bool({"entries", "pg_config"} & {*data})


def has_dumps(text: str) -> bool:
    return ('"pg_config"' in text or '"profiling_name"' in text) and bool(_START.search(text))


class Recordings:
    """Takes the dumps of a job's ranks one by one."""

    def __init__(self) -> None:
        self.notes: list[str] = []
        self.world_size = 0
        self._ranks: dict[int, RankEvidence] = {}
        self._newest: dict[int, int] = {}
        self._wrapped = False
        """Some dump lacks its rank's first calls."""
        self._members: dict[tuple[int, str], Sequence[int]] = {}

    def add_text(self, name: str, text: str) -> None:
        """One dump, or several under headings, as `tail -n +1 *` prints them."""
        end = 0
        while start := _START.search(text, end):
            above = text[end : start.start()].splitlines()[-4:]
            try:
                data, end = json.JSONDecoder().raw_decode(text, start.start())
            except (ValueError, RecursionError) as error:
                raise damaged(name, str(error)) from None
            titles = [line.strip("=<> ") for line in above if line.startswith("==>")]
            ranks = [h.ranks[0] for line in above if (h := read_heading(line.strip())) and h.ranks]
            self.add(titles[-1] if titles else name, data, ranks[-1] if ranks else None)

    def add(self, name: str, data: object, rank: int | None = None) -> None:
        rank = _rank_in(name) if rank is None else rank
        try:
            dump = _Dump.model_validate(data)
            entries = [_Entry.model_validate(entry) for entry in dump.entries[-MOST_ENTRIES:]]
            members = {group: _members(config) for group, config in dump.pg_config.items()}
            evidence = _history(rank, entries, members)
        except ValidationError as error:
            first = error.errors()[0]
            raise damaged(name, f"{'.'.join(map(str, first['loc']))}: {first['msg']}") from None
        except ValueError as error:
            raise damaged(name, str(error)) from None
        evidence.file = name
        newest = entries[-1].time_created_ns if entries else 0
        if rank in self._ranks:
            self.notes.append(
                f"Rank {rank} has several Flight Recorder dumps; the newest was read."
            )
            if newest < self._newest[rank]:
                return
        self._ranks[rank], self._newest[rank] = evidence, newest
        self._wrapped |= bool(entries and entries[0].record_id)
        self._members |= {(rank, group): ranks for group, ranks in members.items() if ranks}
        self.world_size = max(
            self.world_size, rank + 1, *(ranks[-1] + 1 for ranks in members.values() if ranks)
        )

    def ranks(self, world_size: int) -> list[RankEvidence]:
        users: dict[str, list[int]] = defaultdict(list)
        for number, rank in self._ranks.items():
            for name in rank.groups:
                users[name].append(number)
        guessed = {name: compact(numbers) for name, numbers in users.items()}
        guessed["0"] = range(world_size)
        for number, rank in self._ranks.items():
            for name, group in rank.groups.items():
                group.ranks = self._members.get((number, name)) or guessed[name]
        if any((users[name][0], name) not in self._members for name in users.keys() - {"0"}):
            self.notes.append(
                "These dumps do not list the members of subgroups, so a rank counts as one only "
                "if it has made a call there."
            )
        ranks = list(self._ranks.values())
        for rank in ranks if self._wrapped else ():
            # Sends and receives pair up by their order, so both ends must count from one place.
            rank.calls = [c for c in rank.calls or () if c.state != "done" or not is_p2p(c)]
            _number_transfers(rank.calls)
        _reopen_failed_calls(ranks)
        return ranks


def damaged(name: str, problem: str) -> StagewatchError:
    return StagewatchError(f"{name} is a damaged Flight Recorder dump ({problem[:200]})")


def _rank_in(name: str) -> int:
    path = PurePosixPath(NAMESAKE.sub("", name))
    last = _LAST_NUMBER.search(path.name)
    for number in (rank_in(path.name), int(last[1]) if last else None, rank_in(path.parent.name)):
        if number is not None and number < MAX_RANKS:
            return number
    raise StagewatchError(
        f"{name} is a Flight Recorder dump, which does not say its rank; give each rank's file, "
        "named as torch names it, such as nccl_trace_rank_3"
    )


def _members(config: _Config) -> Sequence[int]:
    listed = config.ranks
    return compact(
        list(map(int, re.findall(r"\d+", listed))) if isinstance(listed, str) else listed
    )


def _history(rank: int, entries: list[_Entry], members: dict[str, Sequence[int]]) -> RankEvidence:
    evidence = RankEvidence(rank=rank, joined="yes")
    made = list(_calls(entries, members, evidence.groups))
    whole = not entries or entries[0].record_id == 0
    made = [(e, call) for e, call in made if whole or call.state != "done" or not is_p2p(call)]
    _number_transfers(call for _, call in made)
    first_open = next((i for i, (_, call) in enumerate(made) if call.state != "done"), len(made))
    recent = max(0, min(first_open, len(made) - 1) - KEPT_CALLS)
    sites: dict[str, int] = {}
    newest = max((entry.time_created_ns for entry in entries), default=0)
    for entry, call in made[recent:]:
        # Only the order of the ages matters: no clock says when the dump was taken.
        call.age = PASSING_SECONDS + (newest - entry.time_created_ns) / 1e9
        frames = _frames(entry.frames)
        call.site = sites.setdefault(repr(frames), len(sites))
        if call.site == len(evidence.sites):
            evidence.sites.append(frames)
    evidence.calls = [call for _, call in made[recent:]]
    _mark_awaited(evidence)
    return evidence


def _number_transfers(calls: Iterable[Call]) -> None:
    counts = Counter[object]()
    for call in filter(is_p2p, calls):
        counts[channel_of(call)] += 1
        call.seq = counts[channel_of(call)]


def _calls(
    entries: list[_Entry], members: dict[str, Sequence[int]], groups: dict[str, Group]
) -> Iterator[tuple[_Entry, Call]]:
    """A batch is its operations and then one `coalesced` entry, which alone has its state."""
    made: list[tuple[_Entry, Call]] = []
    closing: dict[str, _Entry] = {}
    later: dict[str, Call] = {}
    timed = {entry.group for entry in entries if entry.time_discovered_started_ns}
    for entry in reversed(entries):
        if not (named := _NAME.match(entry.profiling_name)):
            raise ValueError(f"{entry.profiling_name!r} is no operation")
        backend, op, name = named[1] or "nccl", op_name(named[2]), entry.group
        groups.setdefault(name, Group(ranks=(), backend="gloo" if backend == "gloo" else "nccl"))
        if op == "coalesced":
            closing[name] = entry
            continue
        end = closing.get(name)
        end = end if end and _numbers(end) == _numbers(entry) else entry
        done = end.retired if backend == "gloo" else end.state == "completed"
        call = _call(op, entry, done)
        if name in timed and backend != "gloo" and not done:
            call.reached = end.state == "started"
        entry.time_created_ns = end.time_created_ns
        if is_p2p(call):
            peers = members.get(name) or range(MAX_RANKS)
            if named[3] is None or int(named[3]) >= len(peers):
                continue
            call.peer = peers[int(named[3])]
            call.batch = 0 if end is entry else end.record_id + 1
        elif (after := later.get(name)) and after.seq == call.seq:
            # The parts of an uneven gather or scatter differ in size from rank to rank.
            after.numel_in = after.numel_out = None
            continue
        else:
            if after and after.state == "done" and backend != "gloo":
                call.state = "done"
            later[name] = call
        made.append((entry, call))
    return reversed(made)


def _numbers(entry: _Entry) -> tuple[int | None, int, int]:
    return entry.collective_seq_id, entry.p2p_seq_id, entry.seq_id


def _call(op: str, entry: _Entry, done: bool) -> Call:
    seq = entry.seq_id if entry.collective_seq_id is None else entry.collective_seq_id
    call = Call(op, entry.group, seq, "done" if done else "issued")
    call.numel_in, call.numel_out = _numel(entry.input_sizes), _numel(entry.output_sizes)
    call.dtype = dtype_name(entry.input_dtypes[0]) if entry.input_dtypes else None
    return call


def _numel(shapes: list[list[int]]) -> int | None:
    total = sum(map(math.prod, shapes))
    return total if shapes and 0 <= total < 1 << 63 else None


class _Frame(BaseModel):
    name: str
    filename: str
    line: int | None = None


def _frames(found: object) -> list[Frame]:
    listed = map(_Frame.model_validate, found[:DEEPEST_STACK] if isinstance(found, list) else ())
    return [Frame(f.name, f.filename, f.line) for f in listed if f.filename.endswith((".py", ">"))]


def _mark_awaited(rank: RankEvidence) -> None:
    """A dump does not show waits. Calls that no finished one has overtaken are taken as awaited."""
    calls = rank.calls or []
    last_done = max((i for i, call in enumerate(calls) if call.state == "done"), default=-1)
    awaited = calls[last_done + 1 :] or [call for call in calls if call.state != "done"][:1]
    for call in awaited:
        if rank.groups[call.group].backend == "nccl" and last_done + 1 < len(calls):
            call.waited = call.age
        elif call is awaited[0]:
            call.state = "blocked"


def _reopen_failed_calls(ranks: list[RankEvidence]) -> None:
    """Gloo retires a call that fails too, so a dump taken after the error shows none open."""
    if any(call.state != "done" for rank in ranks for call in rank.calls or ()):
        return
    last: dict[object, list[tuple[RankEvidence, Call]]] = defaultdict(list)
    for rank in ranks:
        for call in {call.group: call for call in rank.calls or () if not is_p2p(call)}.values():
            last[call.group, rank.groups[call.group].ranks].append((rank, call))
    for made in last.values():
        if len({(call.seq, signature(call)) for _, call in made}) > 1:
            furthest = max(call.seq for _, call in made)
            for _, call in made:
                call.state = "blocked" if call.seq == furthest else "done"
