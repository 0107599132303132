"""What logs say of the ranks' calls. They give numbers and sizes, but no group's members."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from stagewatch.report.model import ComparedCall, Party

from .. import frames as stack
from ..evidence import UNNAMED_OP, Call, LoggedFault, LoggedRank, Process, RankEvidence
from ..findings import Finding
from ..job import Rank, is_p2p
from ..matching import ROOTED, Made, Mismatch, disagreement
from ..phrases import at, compared, line_of, listing, party, sentence, who
from . import mismatches
from .advice import ADVICE, UNDER_WATCH

_NO_SIGN = (
    "That may be a stalled link, a kernel that does not end, or groups used in different orders. "
    "Look for Xid errors in `dmesg` and for warnings with `NCCL_DEBUG=INFO`, and add Flight "
    "Recorder's dumps."
)
_MORE_EVIDENCE = (
    "The logs of all ranks would say more, and so would Flight Recorder's dumps, which "
    f"`TORCH_NCCL_DUMP_ON_TIMEOUT=1` and `TORCH_NCCL_TRACE_BUFFER_SIZE=2000` leave. {UNDER_WATCH}"
)
_STAYED_AWAY = (
    "See what each absent rank was doing instead: it skipped the call in a branch, had fewer "
    "batches, or was stuck in something slow. Its own last log lines, or a `py-spy dump` before "
    "the timeout, will show which. If it is slow work that ends, such as preparing data or saving, "
    "raise `timeout` in `init_process_group`."
)
FIRST_CALL = (
    "A first collective that all ranks enter and none finishes is usually the machines' setup. "
    "Within a node, try `NCCL_P2P_DISABLE=1`, and if that helps turn off PCIe ACS or the IOMMU. "
    "Between nodes, check `NCCL_SOCKET_IFNAME` and the firewall."
)
_ROLL_CALL = (
    "Rank 0 keeps the roll, and its log names the ranks that did not come. If it logged no error, "
    "rank 0 itself was late."
)
_SIZES_OR_CALLS = (
    "Either one call is given tensors whose shape depends on the rank's data, or these are "
    "different calls, and some ranks skipped or added one in a branch or had fewer batches."
)
_SHARDED = (
    "Under ZeRO-3 or FSDP that means that ranks ran different modules: look for experts or "
    "branches that only some batches use, and for `generate` without `synced_gpus=True`."
)
_BARRIER = "NCCL logs a `barrier()` as an all_reduce of one element."
_TIMEOUTS = ("watchdog", "roll_call", "error")
SMALLEST_NODE = 4


@dataclass(frozen=True)
class Entry:
    logged: LoggedRank
    rank: Rank


def logged_rank(logged: LoggedRank | LoggedFault) -> Rank:
    evidence = RankEvidence(rank=logged.rank, file=logged.file, process=Process(pid=logged.pid))
    if isinstance(logged, LoggedRank):
        evidence.sites, evidence.exception = [logged.frames], logged.exception
    return Rank(evidence, logged.host, "live")


def victims(logged: Sequence[LoggedRank]) -> list[Party]:
    return [
        party(rank, f"{_did(each.basis)} {call.op}", line_of(rank, call))
        for each in logged
        for rank, call in _calls([Entry(each, logged_rank(each))])
    ]


def _did(basis: str) -> str:
    return "failed in" if basis == "error" else "timed out in" if basis in _TIMEOUTS else "called"


def explain(logged: Sequence[LoggedRank]) -> list[Finding]:
    """What the most telling kind of message shows: calls that differ, or ranks that stayed away."""
    guesses: list[Finding] = []
    for entries in _by_basis(logged):
        groups: dict[str | None, list[Entry]] = defaultdict(list)
        for entry in entries:
            groups[entry.logged.group].append(entry)
        if len(groups.keys() - {None}) == 1 and not _of_another_group(entries):
            groups = {None: entries}
        waiting = {rank.number for rank, _ in _calls(entries)} - {-1}
        found = [finding for group in groups.values() if (finding := _of_group(group, waiting))]
        if any(finding.confidence != "unsure" for finding in found):
            return found
        guesses = guesses or found
    return guesses


def _of_another_group(entries: list[Entry]) -> bool:
    """Whether timeouts that name no group are seen not to be of the one that is named."""
    enqueued = {e.logged.rank: e.logged.last_enqueued for e in entries if e.logged.group}
    for logged in (e.logged for e in entries if e.logged.group is None):
        own = enqueued.get(logged.rank)
        if logged.in_subgroup or (logged.call and own is not None and own < logged.call.seq):
            return True
    return False


def _by_basis(logged: Sequence[LoggedRank]) -> Iterator[list[Entry]]:
    for basis in ("fingerprint", "analyser", "watchdog", "nccl_debug", "roll_call", "error"):
        entries = [Entry(each, logged_rank(each)) for each in logged if each.basis == basis]
        if _calls(entries):
            yield entries


def _calls(entries: Sequence[Entry]) -> list[Made]:
    return [(e.rank, replace(e.logged.call, site=0)) for e in entries if e.logged.call]


def _of_group(entries: list[Entry], waiting: Collection[int]) -> Finding | None:
    calls = _calls(entries)
    # Without its name, ranks of a subgroup cannot be told from those of its siblings.
    mixed = any(e.logged.in_subgroup and e.logged.group is None for e in entries)
    if sorted(call.op for _, call in calls) == ["recv", "send"]:
        (one, its), (other, theirs) = calls
        ends = [(one, replace(its, peer=other.number)), (other, replace(theirs, peer=one.number))]
        mismatch = disagreement(ends)
        return replace(mismatches.explain(mismatch), confidence="unsure") if mismatch else None
    calls = [(rank, call) for rank, call in calls if not _is_exchange(call)]
    if not calls:
        return None
    basis = entries[0].logged.basis
    seq = Counter(call.seq for _, call in calls).most_common(1)[0][0]
    together = [(rank, call) for rank, call in calls if call.seq == seq]
    # Fingerprints are of one exchange, whatever their numbers.
    met = calls if basis == "fingerprint" else together
    described = [(rank, call) for rank, call in met if call.op != UNNAMED_OP]
    if described and not mixed and (finding := _of_described(described, basis)):
        return finding
    if absent := [entry.rank for entry in entries if _stayed_away(entry.logged, seq)]:
        if free := [rank for rank in absent if rank.number not in waiting]:
            finding = never_joined(free, together, "never joined")
            # Launches are logged one by one, so an excerpt can end between those of one call.
            ragged = basis == "nccl_debug" and len(free) > len(together)
            return replace(finding, confidence="unsure") if ragged else finding
        finding = never_joined(absent, together, "timed out in another group, and never joined")
        return replace(finding, confidence="unsure") if len(absent) < len(together) else None
    # A call with a root can be over on some ranks while others still wait for a third.
    rooted = together[0][1].op in ROOTED and basis == "watchdog"
    apart = [(r, call) for r, call in calls if call.seq < seq or (call.seq > seq and not rooted)]
    if apart and not mixed and (len(apart) < len(together) or basis == "fingerprint"):
        (rank, call), others = apart[0], [rank for rank, _ in apart]
        finding = never_joined(others, together, f"{_did(basis)} {numbered(call)}, and not")
        finding.mismatch[0] = compared(others, call, line_of(rank, call))
        return replace(finding, confidence="unsure", advice=ADVICE["collective_mismatch"])
    return None


def _is_exchange(call: Call) -> bool:
    """A coalesced collective gives two sizes that differ, unlike a batch of sends and receives."""
    sized = call.numel_in and call.numel_out and call.numel_in != call.numel_out
    return is_p2p(call) or (call.op == "coalesced" and not sized)


def _of_described(calls: list[Made], basis: str) -> Finding | None:
    if all(call.op == "coalesced" for _, call in calls):
        return _of_coalesced(calls)
    mismatch = disagreement(calls) if basis != "roll_call" else None
    if mismatch is None:
        return None
    finding = mismatches.explain(mismatch)
    ops = {call.op for _, call in calls}
    if len(ops) == 1 and not any(rank.site(call) for rank, call in calls):
        sharded = basis == "watchdog" and ops < {"all_gather_into_tensor", "reduce_scatter_tensor"}
        finding.advice = f"{_SIZES_OR_CALLS} {_SHARDED}" if sharded else _SIZES_OR_CALLS
    if basis == "watchdog" and any(c.op == "all_reduce" and c.numel_in == 1 for _, c in calls):
        finding.notes.append(_BARRIER)
        finding.advice = ADVICE["collective_mismatch"]
    # Tracebacks give no numbers, so their calls may be of different groups.
    return replace(finding, confidence="unsure") if basis == "error" else finding


def _of_coalesced(calls: list[Made]) -> Finding | None:
    sides: dict[object, list[Made]] = defaultdict(list)
    for rank, call in calls:
        sides[call.numel_in, call.numel_out].append((rank, call))
    if len(sides) == 1:
        return None
    ordered = sorted(sides.values(), key=len, reverse=True)
    finding = mismatches.explain(Mismatch(ordered))
    *few, many = (
        f"{who([rank for rank, _ in side])} brought {side[0][1].numel_in:,} elements"
        for side in (*ordered[1:3], ordered[0])
    )
    summary = sentence(f"to {numbered(calls[0][1])}, {listing(few)}, while {many}")
    return replace(finding, summary=summary)


def _stayed_away(logged: LoggedRank, seq: int) -> bool:
    behind = logged.last_enqueued is not None and logged.last_enqueued < seq
    return logged.absent or (behind and logged.call is None)


def never_joined(absent: list[Rank], together: list[Made], did: str) -> Finding:
    entered = [rank for rank, _ in together]
    rank, call = next((made for made in together if made[0].site(made[1])), together[0])
    line = stack.own_line(rank.site(call))
    name = numbered(call) if call.seq else f"the {call.op}"
    return Finding(
        "p2p_mismatch" if is_p2p(call) else "collective_mismatch",
        sentence(f"{who(absent)} {did} {name}, which {who(entered)} entered{at(line)}"),
        _STAYED_AWAY,
        {rank: party(rank, f"{did} {name}", None) for rank in absent},
        mismatch=[ComparedCall(ranks=[r.number for r in absent]), compared(entered, call, line)],
    )


def of_silence(
    logged: Sequence[LoggedRank], world_size: int | None, excused: set[int], gaps: list[str]
) -> Finding | None:
    """No message gives a rank away, so what is left is the ranks that logged no timeout."""
    if not (entries := next(_by_basis(logged), None)):
        return None
    calls = _calls(entries)
    reported = {rank.number: rank for rank, _ in calls}
    named = {call.seq: call.op for _, call in calls if call.op != UNNAMED_OP}
    calls = [
        (rank, replace(call, op=named.get(call.seq, call.op)))
        if call.op == UNNAMED_OP
        else (rank, call)
        for rank, call in calls
    ]
    kinds = Counter(numbered(call) for _, call in calls)
    where = listing(kind for kind, _ in kinds.most_common(3)) + at(line_of(*calls[0]))
    ranks = who([rank for rank, _ in calls] if -1 in reported else reported.values())
    if entries[0].logged.basis not in _TIMEOUTS:
        summary = f"The calls that the log shows agree, up to {where} on {ranks}."
        return Finding("undetermined", summary, _MORE_EVIDENCE, confidence="unsure")
    size = max(world_size or 0, *((each.rank or 0) + 1 for each in logged))
    call = calls[0][1]
    members = _group_size(call)
    if world_size is None and members in (size, size + 1):
        # Several ranks beyond the last that was heard are probably on a node whose log is missing.
        size = members
        # The group may be one of many, whose calls hold this one up, unless it is the first.
        world_size = size if call.seq == 1 else None
    one_call = len(kinds) == 1 and not _is_exchange(call) and -1 not in reported
    if one_call and not any(entry.logged.in_subgroup for entry in entries):
        joined = {e.rank.number for e in entries if (e.logged.last_enqueued or -1) >= call.seq}
        silent = sorted(set(range(size)) - reported.keys() - joined - excused)
        few = len(silent) < len(reported.keys() | excused) or 2 in (world_size, members)
        if silent and few and not gaps and not _is_a_node(silent):
            absent = [Rank(RankEvidence(rank=number), None, "unseen") for number in silent]
            finding = never_joined(absent, calls, "logged no timeout, and so probably never joined")
            return replace(finding, confidence="unsure")
        if len(reported.keys() | joined) == world_size and call.numel_in is not None:
            summary = f"All {size} ranks timed out in {numbered(call)}, with the same size."
            advice = FIRST_CALL if call.seq == 1 else _NO_SIGN
            return Finding("undetermined", summary, advice, confidence="unsure")
    summary = sentence(f"{ranks} timed out in {where}")
    summary += " A rank that times out is usually a victim, and this log does not show of whom."
    advice = _ROLL_CALL if call.op == "monitored_barrier" else _MORE_EVIDENCE
    return Finding("undetermined", summary, " ".join(gaps) or advice, confidence="unsure")


def _group_size(call: Call) -> int | None:
    """A gather's output is its input times the number of ranks, and a scatter's the reverse."""
    few, many = sorted((call.numel_in or 0, call.numel_out or 0))
    spreads = call.op.startswith(("all_gather", "reduce_scatter"))
    return many // few if spreads and 0 < few < many and many % few == 0 else None


def _is_a_node(ranks: Sequence[int]) -> bool:
    """Whether they are just the ranks of whole nodes, whose logs may simply not have been given."""
    nodes = {rank // SMALLEST_NODE for rank in ranks}
    return len(ranks) == len(nodes) * SMALLEST_NODE


def numbered(call: Call) -> str:
    return f"{call.op} number {call.seq}" if call.seq else call.op
