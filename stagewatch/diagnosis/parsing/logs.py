"""Gathers what a job's log messages say of each rank, wherever they stand."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

from ..evidence import UNNAMED_OP, Call, Frame, LoggedFault, LoggedRank
from ..frames import communication
from ..group_members import MAX_RANKS
from . import messages
from .dumps import add_frame
from .headings import numbers_in
from .lines import Label, Line
from .nccl_debug import Launches
from .operations import dtype_name, op_name
from .tracebacks import Traceback

_FIELD = re.compile(
    r"(SeqNum|SequenceNumber|NumelIn|NumelOut|OpType|TensorDtypes)=(\w{1,18}|[A-Z_]{1,40})"
    r"(?=[,)]|OpType)|(TensorShape)=\[([\d,\s]{0,200})\]"
)
_GROUP_RANK = re.compile(r"Rank ?(\d{1,6})\]")
_GROUP = re.compile(r"\[PG ?(?:ID ?\d{1,9} ?PG ?GUID ?)?(\w{1,60}?)(?:\W|Rank)")
_FAILED_WORK = re.compile(r"at ?(?:NCCL ?)?work(?: ?sequence ?id)?: ?(\d{1,18})")
_NCCL_PROCESS = re.compile(r"([\w.-]{1,120}):(\d{1,9}):\d{1,9} ?\[(\d{1,3})\]")
_ELISION = re.compile(
    r"\W{0,9}(?:\.{3,9}|…|(?:[\w ]{0,30} )?(?:snip|truncated|omitted)\w{0,4})\W{0,9}"
)
_STORE_GONE = re.compile(r"reset|closed|broken|got ?0 ?bytes")
_MAY_BE_ERROR = re.compile(r"either an error|failure detected")
_BLOCKS = ("timeout", "status", "gloo_timeout", "barrier_absent")
MOST_FAULTS = 1000

Values = dict[str, str]


class LogReader:
    """Takes the lines of any number of logs."""

    def __init__(self) -> None:
        self.world_size: int | None = None
        self.unread: list[str] = []
        """Lines that look like messages, and fit no form."""
        self._garbled: set[int] = set()
        self.elided = False
        """Somebody has cut lines out from among the timeouts."""
        self._entries: dict[tuple[str, object, str | None], LoggedRank] = {}
        self._faults: dict[object, LoggedFault] = {}
        self._waits_to_join: list[object] = []
        self._completed: dict[int, int] = {}
        self._holders: dict[tuple[str, str], set[int | None]] = defaultdict(set)
        """By a group's name and a number within it, the ranks that gave those as theirs."""
        self._launches = Launches()
        self._hearsay: dict[int, Call] | None = {}
        """What fingerprints say of other ranks than their own. None once one is of a subgroup."""
        self._any_cut = False
        self._begin(None)

    def _begin(self, file: str | None) -> None:
        self._file, self._label, self._line = file, Label(), ""
        self._speaker: LoggedRank | None = None
        """Only a message's first line has a prefix; its further lines are this rank's."""
        self._analysed: Call | None = None
        self._analysed_frames = LoggedRank()
        self._desync_seq = 0
        self._timed_out = self._watchdog_spoke = self._cut = False
        self._raised_in_time: dict[str, bool] = {}
        """By an error's line, whether it first stood before the watchdog's timeouts."""

    def read(self, lines: Iterable[Line], file: str | None) -> bool:
        """Whether any line was a message."""
        self._begin(file)
        told = False
        for self._label, self._line in lines:
            understood = False
            if "Error" in self._line:
                self._raised_in_time.setdefault(self._line.strip(), not self._watchdog_spoke)
            for kind, values in messages.matches(self._line):
                understood |= kind != "world_size" and self._take(kind, values)
                if "size" in values:
                    self.world_size = min(max(self.world_size or 0, int(values["size"])), MAX_RANKS)
            told |= understood
            if not understood and messages.looks_relevant(self._line):
                self.unread.append(self._line)
                self._garbled |= {self._label.rank} if self._label.rank is not None else set()
            elif _ELISION.fullmatch(self._line.strip()):
                self._cut = True
                self.elided |= self._timed_out
        self._any_cut |= self._cut
        return told

    @property
    def may_lack_calls(self) -> bool:
        """Whether a line that was not understood may have been a rank's last word on a call."""
        heard = {entry.rank for entry in self._entries.values()}
        return bool(self._garbled - heard) or any(map(messages.CALL_SCRAP.search, self.unread))

    def _take(self, kind: str, values: Values) -> bool:
        """False if the message lacks what it takes to use it."""
        take: Callable[[Values], bool | None] | None = getattr(self, f"_take_{kind}", None)
        self._timed_out |= kind in _BLOCKS and not _MAY_BE_ERROR.search(self._line)
        if take:
            return take(values) is not False
        speaker = self._nccl_speaker()
        fault = LoggedFault(kind=kind, values=values, after_timeout=self._timed_out)
        fault.rank, fault.host, fault.file = speaker.rank, speaker.host, speaker.file
        fault.pid = speaker.pid
        if len(self._faults) < MOST_FAULTS:
            key = kind, fault.rank, fault.host, *values.values()
            self._faults.setdefault(key, fault)
            self._waits_to_join += [key] if "Waiting in store" in self._line else []
        return True

    def add_traceback(self, traceback: Traceback, file: str | None) -> None:
        self._file, self._label = file, traceback.dump.label
        summary = traceback.exception.summary if traceback.exception else ""
        rank = messages.speaker(summary) if self._label.rank is None else self._label.rank
        if rank is None and not self._raised_in_time.get(summary, True):
            # Of a driver or a server that has lost its workers.
            return
        entry = self._entry("error", rank, key=len(self._entries) if rank is None else rank)
        if entry.exception is None:
            entry.exception, entry.frames = traceback.exception, traceback.frames
        if any(kind == "gloo_timeout" for kind, _ in messages.matches(summary)):
            entry.call = Call(communication(traceback.frames) or UNNAMED_OP, "", 0, "issued")

    def faults(self) -> list[LoggedFault]:
        for fault in self._faults.values():
            if fault.rank is None:
                fault.rank = self._launches.rank_of(fault.host, fault.pid, self.world_size)
        return list(self._faults.values())

    def logged(self) -> list[LoggedRank]:
        entries = list(self._entries.values())
        entries += (
            LoggedRank(basis="fingerprint", rank=rank, call=call)
            for rank, call in (self._hearsay or {}).items()
            if ("fingerprint", rank, None) not in self._entries
        )
        watched = [entry for entry in entries if entry.basis == "watchdog"]
        # Torch 2.3 numbers each process's groups alone, so that siblings have one name.
        shared = {group for (group, _), ranks in self._holders.items() if len(ranks) > 1}
        for entry in watched:
            if entry.group in shared:
                entry.group, entry.in_subgroup = None, True
        if not any(entry.call for entry in watched):
            # Only dump signals: a rank waits in the work after the last that it completed.
            for entry in watched:
                waits_in = max(self._completed.get(id(entry), math.inf), 0) + 1
                if waits_in <= (entry.last_enqueued or 0):
                    entry.call = Call(UNNAMED_OP, "", int(waits_in), "issued")
        errors = [entry for entry in entries if entry.basis == "error"]
        timed_out = {entry.call.op for entry in errors if entry.call} - {UNNAMED_OP}
        for entry in errors if timed_out else ():
            # The first to time out ends its connections, which fails the calls of the rest.
            if not entry.call and (op := communication(entry.frames)) and op not in timed_out:
                entry.call = Call(op, "", 0, "issued")
        raised = {entry.rank: entry.frames for entry in errors if entry.rank is not None}
        for entry in entries:
            if entry.call and entry.basis in ("fingerprint", "roll_call"):
                entry.frames = raised.get(entry.rank or 0, []) if entry.rank is not None else []
                if entry.call.op == UNNAMED_OP:
                    entry.call.op = communication(entry.frames) or UNNAMED_OP
        entries += self._launches.logged(self.world_size, not self._any_cut)
        return sorted(entries, key=lambda entry: entry.rank or 0)

    def _entry(
        self, basis: Any, rank: int | None, group: str | None = None, key: object = None
    ) -> LoggedRank:
        """A line's host and file are those of the rank that wrote it, not of one that it names."""
        rank = rank if rank is not None and 0 <= rank < MAX_RANKS else None
        place = basis, rank if key is None else key, group
        entry = self._entries.setdefault(place, LoggedRank(basis=basis, rank=rank, group=group))
        if self._label.rank == rank or basis == "watchdog":
            entry.host, entry.pid = entry.host or self._label.host, entry.pid or self._label.pid
            entry.file = entry.file or self._file
        return entry

    def _watchdog_rank(self) -> tuple[LoggedRank, bool] | None:
        """The rank that speaks, and whether its number in the group is another."""
        named = _GROUP_RANK.search(self._line)
        local = int(named[1]) if named else None
        rank = local if self._label.rank is None else self._label.rank
        if rank is None or rank >= MAX_RANKS:
            return None
        self._speaker = self._entry("watchdog", rank)
        return self._speaker, local not in (None, rank)

    def _take_timeout(self, values: Values) -> bool:
        call, found = _call(values["fields"]), self._watchdog_rank()
        if call is None or found is None:
            return False
        entry, in_subgroup = found
        self._watchdog_spoke = True
        if entry.call is None or entry.call.op == UNNAMED_OP:
            entry.call, entry.in_subgroup = call, in_subgroup
        elif self._label.rank is None and (entry.call.seq, entry.call.op) != (call.seq, call.op):
            # Several processes call themselves by this number.
            entry.in_subgroup = True
        return True

    def _take_status(self, values: Values) -> bool:
        if not (found := self._watchdog_rank()):
            return False
        entry, in_subgroup = found
        group = named[1] if (named := _GROUP.search(self._line)) else None
        failed = _FAILED_WORK.search(self._line)
        # A dump signal gives the default group's counts, whichever group timed out.
        if group and (group != entry.group if entry.group else entry.call and not failed):
            entry = self._entry("watchdog", entry.rank, group)
        if group and (local := _GROUP_RANK.search(self._line)):
            self._holders[group, local[1]].add(entry.rank)
        entry.group = entry.group or group
        entry.in_subgroup |= in_subgroup
        entry.last_enqueued = int(values["enqueued"])
        if "completed" in values:
            self._completed[id(entry)] = int(values["completed"])
        if failed and entry.call is None:
            entry.call = Call(UNNAMED_OP, "", int(failed[1]), "issued")
        return True

    def _take_stack_heading(self, _: Values) -> None:
        self._watchdog_rank()
        if self._speaker:
            self._speaker.frames = []

    def _take_call_frame(self, values: Values) -> None:
        if speaker := (self._watchdog_rank() or (self._speaker,))[0]:
            add_frame(speaker.frames, _frame(values))

    def _take_desync_call(self, values: Values) -> None:
        if not (self._speaker and self._speaker.in_subgroup):
            entry = self._speaker = self._entry("watchdog", int(values["rank"]))
            self._desync_seq = int(values["seq"])
            entry.call = entry.call or Call(op_name(values["op"]), "", self._desync_seq, "issued")

    def _take_desync_absent(self, values: Values) -> None:
        behind = int(values.get("seq", -1)) < self._desync_seq
        if behind and not (self._speaker and self._speaker.in_subgroup):
            for rank in numbers_in(values["ranks"]):
                new = LoggedRank(rank=rank)
                self._entries.setdefault(("watchdog", rank, None), new).absent = rank < MAX_RANKS

    def _take_fingerprint(self, values: Values) -> bool:
        if not (call := _call(values.get("fields") or f"OpType={values.get('op', '')},")):
            return False
        rank, own = int(values["rank"]), messages.speaker(self._line)
        if rank == own or own is None:
            speaker = rank if self._label.rank is None else self._label.rank
            self._speaker = self._entry("fingerprint", speaker)
            self._speaker.call = call
            self._hearsay = self._hearsay if speaker == rank else None
        elif self._hearsay is not None and self._speaker and self._speaker.call:
            # The message names the first rank that differs, so those before it made the same call.
            for other in range(len(self._hearsay), min(rank + 1, MAX_RANKS)):
                self._hearsay[other] = call if other == rank else self._speaker.call
        return True

    def _take_analysis(self, values: Values) -> None:
        """Later findings of the analyser mostly follow from its first."""
        first = not any(basis == "analyser" for basis, _, _ in self._entries)
        self._analysed = Call(UNNAMED_OP, "", int(values["seq"]), "issued") if first else None

    def _take_analysed_group(self, values: Values) -> None:
        if self._analysed:
            self._analysed.group = values["group"]

    def _take_analysed_op(self, values: Values) -> None:
        if self._analysed:
            self._analysed.op = op_name(values["op"])

    def _take_analysed_missing(self, values: Values) -> None:
        for rank in numbers_in(values["ranks"]) if self._analysed else ():
            self._entry("analyser", rank).absent = True

    def _take_analysed_expected(self, values: Values) -> None:
        for rank in numbers_in(values["ranks"]) if self._analysed else ():
            if not (entry := self._entry("analyser", rank)).absent:
                entry.call, entry.frames = self._analysed, self._analysed_frames.frames

    def _take_analysed_culprit(self, values: Values) -> None:
        if self._analysed:
            detail = values.get("detail", "").strip(", ") or values["error"]
            found = {"op": self._analysed.op, "seq": str(self._analysed.seq), "detail": detail}
            rank = self._entry("analyser", int(values["rank"])).rank
            fault = LoggedFault(kind="analysed_mismatch", values=found, rank=rank)
            self._faults["analysed_mismatch", rank] = fault

    def _take_analysed_frame(self, values: Values) -> None:
        if self._analysed:
            add_frame(self._analysed_frames.frames, _frame(values))

    def _nccl_speaker(self) -> LoggedRank:
        label, named = self._label, _NCCL_PROCESS.search(self._line, 0, 300)
        host, pid = (named[1], int(named[2])) if named else (label.host, label.pid)
        local = _GROUP_RANK.search(self._line)
        rank = int(local[1]) if label.rank is None and local else label.rank
        return LoggedRank(basis="nccl_debug", rank=rank, host=host, pid=pid, file=self._file)

    def _take_launch(self, values: Values) -> bool:
        if named := _NCCL_PROCESS.search(self._line, 0, 300):
            self._launches.take(self._nccl_speaker(), int(named[3]), values)
        return named is not None

    _take_communicator = _take_launch

    def _take_barrier_absent(self, values: Values) -> None:
        self._take_barrier_reached({"rank": "0"})
        for rank in numbers_in(values["ranks"]) if self._label.rank in (None, 0) else ():
            self._entry("roll_call", rank).absent = True

    def _take_barrier_reached(self, values: Values) -> None:
        rank = int(values["rank"]) if self._label.rank is None else self._label.rank
        self._entry("roll_call", rank).call = Call("monitored_barrier", "", 0, "issued")

    def _take_id_awaited(self, values: Values) -> None:
        """The group's first rank publishes NCCL's id when it reaches the group's first call."""
        local = int(values["rank"])
        rank = local if self._label.rank is None else self._label.rank
        detail, key = values.get("detail", "").lower(), values.get("key", "0")
        if _STORE_GONE.search(detail):
            self._take("store_gone", {})
            return
        self._timed_out = True
        self._entry("roll_call", rank).call = Call(UNNAMED_OP, "", 0, "issued")
        # The key of a send or receive is its two ranks, the lower of which publishes the id.
        first = key.partition(":")[0] if ":" in key else "0"
        in_subgroup = rank != local or ("keys:" in detail and "/0//" not in detail)
        if in_subgroup or not first.isdecimal():
            self._take("id_missing", {})
        else:
            self._entry("roll_call", int(first[:9])).absent = True

    def _take_all_joined(self, _: Values) -> None:
        """Ranks log their wait every ten seconds, also when it ends well."""
        for key in self._waits_to_join:
            self._faults.pop(key, None)
        self._waits_to_join.clear()

    def _take_routine(self, _: Values) -> None:
        """A healthy job logs these too."""

    def _take_gloo_timeout(self, _: Values) -> None:
        if self._label.rank is not None:
            entry = self._entry("error", self._label.rank)
            entry.call = entry.call or Call(UNNAMED_OP, "", 0, "issued")


def _frame(values: Values) -> Frame:
    return Frame(values["function"], values["file"], int(values["line"]))


def _call(text: str) -> Call | None:
    """Of a timeout or a fingerprint. A value that is cut short is left out."""
    fields = {a or c: b or d for a, b, c, d in reversed(_FIELD.findall(text))}
    numbers = {name: int(value) for name, value in fields.items() if value.isdecimal()}
    if "OpType" not in fields:
        return None
    seq = numbers.get("SeqNum") or numbers.get("SequenceNumber", 0)
    call = Call(op_name(fields["OpType"]), "", seq, "issued")
    call.numel_in, call.numel_out = numbers.get("NumelIn"), numbers.get("NumelOut")
    if "TensorShape" in fields and call.numel_in is None:
        numel = math.prod(map(int, re.findall(r"\d{1,18}", fields["TensorShape"])))
        call.numel_in = call.numel_out = min(numel, 1 << 62)
    call.dtype = dtype_name(fields["TensorDtypes"]) if "TensorDtypes" in fields else None
    return call
