"""The forms of the log messages that bear on a hang, from torch 1.x and 2.x, NCCL and gloo.

A form's kind says what `LogReader` does with it. Kinds that it does not know are faults, which
`explanations/logged_faults.py` words.
"""
# ruff: noqa: E501

import re
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

MOST_IN_A_LINE = 8


class Form(NamedTuple):
    kind: str
    mark: str
    """A word of the message, which is quicker to look for than the pattern."""
    pattern: re.Pattern[str]


def _form(kind: str, mark: str, pattern: str) -> Form:
    """A space matches none too, since a wrapped line may have lost it. `<name>` takes a number."""
    pattern = re.sub(r"(?<!\?P)<([a-z_]+)>", r"(?P<\1>-?\\d{1,18})", pattern)
    return Form(kind, mark, re.compile(pattern.replace(" ", r"\s{0,3}")))


_PEER = r"\[?(?P<peer>[\w.:%-]{1,120}?)(?:\]:|<)\d"
_COMPLETION = rf"Got completion (?:from peer {_PEER}.{{0,20}}?)?with (?:error |status=)"
_PROTECTION = r"(?:4\b|IBV_WC_LOC_PROT_ERR)"
_NUMBERS = r"[\d,\s]{1,100000}"
_STATUS = r"[Ll]ast enqueued (?:[A-Z]{4} )?work: <enqueued>,(?: last completed (?:[A-Z]{4} )?work: <completed>)?"

FORMS = (
    # NCCL's watchdog in torch. `[Rank N]` counts within the process group.
    _form("timeout", "Work", r"Work[NXHR]CCL\((?!.{0,300}?raised the following)(?P<fields>(?:SeqNum|OpType)=.{0,300})"),
    _form("status", "enqueued", _STATUS),
    _form("stack_heading", "failed", r"Stack trace of the failed collective:"),
    _form("call_frame", "from", r"^ #\d{1,4} (?P<function>\S{1,200})\sfrom (?P<file>\S{1,1000}):<line>$"),
    _form("desync_call", "Timeout", r"\[<rank>\] Timeout at collective: (?P<op>\w{1,40}), #<seq>"),
    _form("desync_absent", "finished", rf"\[(?P<ranks>{_NUMBERS})\] finished collective #\d{{1,18}}, but didn.t join"),
    _form("desync_absent", "lagging", rf"\[(?P<ranks>{_NUMBERS})\] are the lagging ranks"),
    _form("desync_absent", "joined", rf"\[(?P<ranks>{_NUMBERS})\] joined but didn.t finish collective #<seq>"),
    _form("call_failed", "failed", r"Some NCCL operations have failed"),
    _form("call_failed", "async", r"raised the following async exception"),
    _form("routine", "Running", r"\] Running collective: Collective"),
    _form("dump_signal", "signal", r"Received a (?:global )?dump signal"),
    _form("cuda_error", "CUDA", r"watchdog thread terminated with exception: (?P<error>CUDA error:(?:[\s-]\w{1,20}){1,12})"),
    _form("watchdog_stuck", "stuck", r"watchdog got stuck for <seconds> seconds"),
    _form("watchdog_stuck", "Heartbeat", r"Heartbeat monitor timed out"),
    # TORCH_DISTRIBUTED_DEBUG=DETAIL. Before torch 2.1 a rank gives only its own call.
    _form("fingerprint", "FingerPrint", r"Rank <rank> is running (?:inconsistent )?collective: (?:CollectiveFingerPrint\((?P<fields>(?:(?!Rank \d).){0,600})|(?P<op>[A-Z_]{3,40})\.)"),
    _form("calls_differ", "between", r"mismatch between collectives on ranks(?:.{0,900}?but Rank <peer>)?(?:.{0,900}?following aspects: (?P<aspects>.{1,120}))?"),
    # The Flight Recorder's analyser.
    _form("analysis", "joining", r"Not all ranks joining collective,? (?:sequence number: )?<seq>"),
    _form("analysis", "sequence", r"[Cc]ollective sequence number: <seq>"),
    _form("analysed_group", "group", r"^group info: (?P<group>\S{1,80})"),
    _form("analysed_op", "collective", r"^collective: \w{1,20}:(?P<op>\w{1,60})"),
    _form("analysed_missing", "issing", rf"^[Mm]issing ranks: [{{\[](?P<ranks>{_NUMBERS})"),
    _form("analysed_expected", "expected", rf"^expected ranks: [{{\[](?P<ranks>{_NUMBERS})"),
    _form("analysed_culprit", "Culprit", r"Culprit rank <rank>; Error type: (?P<error>\w{1,40})(?P<detail>(?:(?!Culprit).){0,200})"),
    _form("analysed_frame", "at", r"^ (?P<function>\S{1,200})\sat\s(?P<file>\S{1,1000}):<line>$"),
    # NCCL_DEBUG=INFO, with NCCL_DEBUG_SUBSYS=COLL for the calls.
    _form("communicator", "nranks", r"comm (?P<comm>0x[\da-f]{1,16}) rank <rank> nranks <size> cudaDev(?:.{0,200}?commId (?P<id>0x[\da-f]{1,16}))?"),
    _form("launch", "opCount", r"INFO (?P<op>[A-Za-z]{1,30}): opCount (?P<number>[\da-f]{1,16}) sendbuff.{0,120}?count <numel> datatype <dtype> op \d{1,9} root <root> comm (?P<comm>0x[\da-f]{1,16}) \[nranks=<size>\]"),
    # Waits whose message names who did not come.
    _form("barrier_absent", "monitoredBarrier", rf"Ranks? (?P<ranks>{_NUMBERS}) failed to pass monitoredBarrier"),
    _form("barrier_reached", "monitoredBarrier", r"Rank <rank> successfully reached monitoredBarrier"),
    _form("id_awaited", "ncclUniqueId", r"\[<rank>\] is setting up NCCL communicator and retr[ei]{2}ving ncclUniqueId from \[0\] via c10d key-value store by key '(?P<key>[\w:]{0,60})'(?P<detail>.{0,300})"),
    _form("gloo_timeout", "waiting", r"Timed out waiting \d{1,12}ms for (?:send|recv) operation"),
    # Faults.
    _form("too_few_joined", "joined", r"waiting for \w{7}\. <joined>/<expected> (?:clients|workers) joined"),
    _form("too_few_joined", "barrier", r"store based barrier (?:on rank|to initialize).{0,200}?world_size=<expected>, (?:worker_count|num_workers_joined)=<joined>"),
    _form("all_joined", "Completed", r"Completed store-based barrier"),
    _form("store_unreachable", "socket", r"client socket has (?:timed out after \w{1,20} while trying to connect to|failed to connect to any network address of) \((?P<address>[\w.:-]{1,120}), <port>\)"),
    _form("store_unreachable", "socket", r"client socket has timed out after \w{1,20} while trying to connect to (?P<address>[\w.-]{1,120}):<port>"),
    _form("unknown_host", "gai", r"network addresses of \((?P<address>[\w.-]{1,120}), <port>\) cannot be retrieved \(gai error: -[235] "),
    _form("lock_held", "lock", r"waiting to acquire lock on (?P<path>\S{1,300})"),
    _form("lock_held", "lock", r"The file lock '(?P<path>[^']{1,300})' could not be acquired"),
    _form("store_gone", "bytes", r"Failed to recv, got 0 bytes|failed to recv, got 0 bytes"),
    _form("port_taken", "listen", r"server socket has failed to listen on any local network address(?:.{0,20}?port: <port>)?"),
    _form("rendezvous_timeout", "Rendezvous", r"Rendezvous(?:Timeout|Connection)Error(?::|$)"),
    _form("member_missing", "keys", r"ms, keys: \S{0,200}?(?P<default>default_pg/0/)?/(?:cpu|cuda)//\d{1,9}/(?:rank_)?<member>(?!\S)"),
    _form("store_timeout", "key", r"(?:wait timeout after \d{1,12}ms, keys|Timeout waiting for key): (?P<key>[^\s,]{1,200})"),
    _form("store_timeout", "Timeout", r"Error: Socket Timeout"),
    _form("loopback", "resolve", r"Unable to resolve hostname to a \(local\) address"),
    _form("loopback", "remote=[127", r"remote=\[127\."),
    _form("unreachable", "onnect", rf"\] connect {_PEER}\d{{0,5}}: (?:Connection|No route|Network)"),
    _form("unreachable", "onnect", r"WARN (?:Call to )?[Cc]onnect failed"),
    _form("unreachable", "connectFullMesh", rf"connectFullMesh failed(?:.{{0,300}}?remote={_PEER})?"),
    _form("unreachable", "onnect", rf"[Cc]onnect to {_PEER}\d{{0,5}}> failed"),
    _form("unreachable", "onnect", r"socket(?:Poll|Start)Connect: connect (?:to \S{1,120} )?returned(?!.{0,80}retrying)"),
    _form("retrying", "onnect", r"socket(?:Poll|Start)Connect: connect (?:to \S{1,120} )?returned.{0,80}retrying"),
    _form("shared_gpu", "Duplicate", r"Duplicate GPU detected : rank <one> and rank <other> both on CUDA device"),
    _form("different_models", "DDP", r"but Rank <one> has <own> params, while rank <other> has inconsistent (?P<theirs>[1-9]\d{0,5}) params"),
    _form("different_shapes", "appears", r"params\[<index>\] in this process with sizes \[(?P<shape>[\d,\s]{0,80})\] appears not to match"),
    _form("first_call_failed", "DDP", r"while rank <other> has inconsistent (?P<theirs>0|-\d{1,20}|\d{7,20}) params"),
    _form("calls_differ", "Mismatched", r"Mismatched collective detected(?:.{0,60}?around rank <peer>)?"),
    _form("different_sizes", "mismatch", rf"(?:peer {_PEER}.{{0,20}}?)?collective mismatch error,? local size <own> remote size <theirs>"),
    _form("different_sizes", "truncated", rf"(?:peer {_PEER}.{{0,20}}?)?[Mm]essage truncated : receiv(?:ing|ed) <theirs> bytes instead of <own>"),
    _form("different_sizes", "preamble", r"op\.preamble\.length <= op\.nbytes\. <theirs> vs <own>"),
    _form("protection_error", "completion", rf"{_COMPLETION}{_PROTECTION}"),
    _form("link_error", "completion", rf"{_COMPLETION}(?!{_PROTECTION})(?P<status>\w{{1,40}})"),
    _form("link_error", "async", r"Got (?:async|non-fatal async) (?:error )?event : (?P<status>port error|local [a-z\s]{1,40}error)"),
    _form("peer_gone", "closed", rf"Connection closed by (?:remote )?peer(?: {_PEER})?"),
    # With the error's number it is Python's, and of some other connection, such as a download's.
    _form("peer_gone", "reset", rf"(?:Read error {_PEER}\d{{0,5}}: )?(?<!104,\s')(?<!104\]\s)Connection reset by peer"),
    _form("peer_gone", "remote", r"remote process exited or there was a network error"),
    _form("killed", "exitcode", r"failed \(exitcode: (?P<signal>-(?:9|11|7))\) local_rank: <local> \(pid: <pid>\)"),
    _form("killed", "terminated", r"process <local> terminated with signal (?P<signal>SIG(?:KILL|SEGV|BUS))"),
    _form("out_of_memory", "oom", r"Detected \d{1,6} oom.kill event"),
    _form("world_size", "", r"(?i:\b(?:nranks|world[_\s]size))['\"]?[\s=:]{1,3}(?P<size>\d{1,6})\b"),
)  # fmt: skip

# Lines like those above, of which the user is told if no form fits.
_LOOKS_RELEVANT = re.compile(r"NCCL WARN|\[[EF][\d\s:.]{0,30}ProcessGroup\w{1,9}\.cpp")
# What comes with a timeout or an error, and adds nothing to it.
_SAYS_NOTHING = re.compile(
    r"To avoid data inconsistency|dump(?:ing)? debug info"
    r"|dump signal|signal dumping|Stack trace of the failed"
    r"|Terminating the process|Flight ?Recorder|Finished writing|[Aa]bort|timed out in monitored"
)
_SPEAKER = re.compile(
    r"(?:Rank ?|\[)(\d{1,6}) ?(?:\] is setting up|is ?running|successfully|\]: Rank)"
)
CALL_SCRAP = re.compile(
    r"Watchdog caught|WorkNCCL|OpType=|Timeout\(ms\)|before timing out|FingerPrint|opCount \w+ send"
)


def matches(line: str) -> Iterator[tuple[str, dict[str, str]]]:
    """The kind and the values of each message in a line."""
    for form in FORMS:
        if form.mark in line:
            for found in islice(form.pattern.finditer(line), MOST_IN_A_LINE):
                yield form.kind, {key: value for key, value in found.groupdict().items() if value}


def speaker(message: str) -> int | None:
    """The rank that an error says it was raised on, counted within its group."""
    found = _SPEAKER.search(message, 0, 600)
    return int(found[1]) if found else None


def looks_relevant(line: str) -> bool:
    if CALL_SCRAP.search(line):
        return True
    return _LOOKS_RELEVANT.search(line) is not None and not _SAYS_NOTHING.search(line)
