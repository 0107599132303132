"""Log messages that tell of a fault by themselves."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from stagewatch.report.model import Cause, Confidence

from ..evidence import LoggedFault
from ..findings import Finding
from ..phrases import listing, party, sentence, who
from .advice import ADVICE
from .timeouts import FIRST_CALL, logged_rank

_OPTIONAL = re.compile(r"\[([^\]]*)\]")
_VALUE = re.compile(r"\{(\w+)\}")
_INTERFACES = (
    "Check that the nodes reach each other on the interface that `NCCL_SOCKET_IFNAME` or "
    "`GLOO_SOCKET_IFNAME` names, and that no firewall closes its ports."
)
_FIRST_TO_END = (
    "This error only follows from another process's end. Read the log of the process that ended "
    "first, and after a SIGKILL look in `dmesg` for the out-of-memory killer."
)
MOST_HOSTS = 3


class Meaning(NamedTuple):
    cause: Cause
    summary: str
    """`{name}` is a value of the message. A part in brackets is left out if it lacks one."""
    advice: str
    confidence: Confidence = "likely"
    doing: str | None = None
    """Where the rank that logged it is the culprit, what it did."""
    follows: bool = False
    """Any other failure brings it about, so it counts only where there is nothing else."""


# The most telling first.
MEANINGS = {
    "analysed_mismatch": Meaning(
        "collective_mismatch",
        "Flight Recorder's analyser says that {who} disagreed in {op} number {seq}: `{detail}`",
        ADVICE["collective_mismatch"],
        doing="made another call than the rest",
    ),
    "different_models": Meaning(
        "collective_mismatch",
        "DDP found {own} parameters on rank {one} and {theirs} on rank {other}",
        "Build the same model on every rank, with the same parameters frozen. If it is the same, "
        "look for a collective that only some ranks make before DDP is built.",
    ),
    "different_shapes": Meaning(
        "collective_mismatch",
        "DDP found that parameter {index} of {who} has the shape ({shape}), and another on rank 0",
        "Build the same model on every rank. Look for a size that comes from the rank's own data, "
        "such as a vocabulary or a number of classes.",
    ),
    "cuda_error": Meaning(
        "rank_exited",
        "{who} died of `{error}`, which leaves the others waiting",
        "Run with `CUDA_LAUNCH_BLOCKING=1` to find the line that launched the kernel. If it is "
        "always the same GPU, look in `dmesg` on its host for Xid errors.",
        doing="died of a CUDA error",
    ),
    "different_sizes": Meaning(
        "collective_mismatch",
        "{who} expected {own} bytes, and was sent {theirs}[ by {peer}]: the two ends are in "
        "different calls, or their tensors differ in size",
        "`TORCH_DISTRIBUTED_DEBUG=DETAIL` names the ranks and their calls. If those agree, check "
        "that all nodes have the same NCCL version and `NCCL_*` variables.",
    ),
    "shared_gpu": Meaning(
        "rendezvous",
        "ranks {one} and {other} use the same GPU, which NCCL refuses",
        "Call `torch.cuda.set_device(local_rank)` before the first collective, and start no more "
        "ranks on a node than it has GPUs.",
    ),
    "port_taken": Meaning(
        "rendezvous",
        "the job's store could not listen on its port[, {port}]",
        "Another process has the port, often one left from an earlier run. End that, or choose "
        "another MASTER_PORT.",
    ),
    "killed": Meaning(
        "rank_exited",
        "local rank {local}[ (pid {pid})][ on {hosts}] died of signal {signal}",
        ADVICE["rank_exited"],
    ),
    "out_of_memory": Meaning(
        "rank_exited",
        "Slurm says that a process of the job was killed for want of memory",
        "Ask for more with `--mem`, or use fewer loader workers. This is the host's memory, not "
        "the GPU's.",
    ),
    "watchdog_stuck": Meaning(
        "rank_frozen",
        "on {who}, torch's own watchdog was stuck[ for {seconds} s], in a call of CUDA or NCCL or "
        "waiting for the GIL, and so could log no timeout",
        "Look in `dmesg` on that host for Xid errors, and take `py-spy dump --native` of the rank "
        "when it happens again. If a long call of CUDA or one that keeps the GIL is expected, "
        "raise `TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC`.",
        "unsure",
        doing="its watchdog is stuck",
    ),
    "protection_error": Meaning(
        "transport_stall",
        "the network card of {who} was refused access to memory (a local protection error)",
        "If `NCCL_NET_GDR_LEVEL=LOC` ends it, GPUDirect RDMA is at fault: turn off PCIe ACS, and "
        "check that `nvidia-peermem` is loaded.",
    ),
    "link_error": Meaning(
        "transport_stall",
        "{who} lost the InfiniBand or RoCE connection[ to {peer}] (status {status})",
        "[Start with the node that has the address {peer}. ]See whether the peer's process died "
        "first, and check the links with `ibstat` and `dmesg`. If it fails at the first "
        "collective, the cards cannot reach each other: on RoCE, check `NCCL_IB_GID_INDEX`.",
    ),
    "store_unreachable": Meaning(
        "rendezvous",
        "{who} could not connect to the job's store at {address}:{port}",
        "Check that rank 0 has started, that {address} is its node's address or a name that every "
        "node resolves to it, and that no firewall closes port {port}.",
    ),
    "too_many_joined": Meaning(
        "rendezvous",
        "the job's store counted {joined} processes, and the job has only {expected}",
        "The count includes an earlier start or another job. Delete the file of a `file://` store "
        "before each start, give each job its own MASTER_PORT, and look above for the error that "
        "made torchrun restart the ranks.",
    ),
    "too_few_joined": Meaning(
        "rendezvous",
        "{joined} of {expected} processes reached the job's store; the message does not say which",
        "Find the nodes whose logs show no such wait: their processes never started, died, or are "
        "still busy before `init_process_group`. Check that all have the same MASTER_ADDR, "
        "MASTER_PORT and world size, and that the launcher starts that many.",
    ),
    "unreachable_loopback": Meaning(
        "rendezvous",
        "{who} could not connect to another rank, which gave a loopback address[, {peer},] as "
        "its own",
        "If the job has several nodes, their host names resolve to that address, or not at all. "
        "Set `GLOO_SOCKET_IFNAME` and `NCCL_SOCKET_IFNAME` to the interface that joins them. On "
        "one node, that rank has ended: read its log.",
    ),
    "unreachable": Meaning(
        "rendezvous", "{who} could not connect to another rank[ at {peer}]", _INTERFACES
    ),
    "calls_differ": Meaning(
        "collective_mismatch",
        "{who} made a collective that does not match another rank's[ (rank {peer} of its "
        "group)][: `{aspects}`]",
        "Every rank of a group must make the same collectives in the same order, on tensors of "
        "the same shape and type. Under `TORCH_DISTRIBUTED_DEBUG=DETAIL`, the whole errors of all "
        "ranks show each one's call and line.",
        follows=True,
    ),
    "first_call_failed": Meaning(
        "undetermined",
        "DDP's first collective did not complete: it read {theirs} as rank {other}'s number of "
        "parameters, which says nothing of the models",
        f"See whether rank {{other}} came too late, or made another call first. {FIRST_CALL}",
        "unsure",
        follows=True,
    ),
    "member_missing": Meaning(
        "rendezvous",
        "{who} waited in vain for rank {member} of a new process group to create it too",
        "See what that rank did instead. Every rank must call `init_process_group` and then each "
        "`new_group`, in the same order and with the same lists of ranks.",
        follows=True,
    ),
    "unknown_host": Meaning(
        "rendezvous",
        "{who} could not look up `{address}`, the host of the job's store",
        "Make that name resolve on every node, as in `/etc/hosts`, or give an IP address as "
        "MASTER_ADDR or torchrun's `--local-addr`.",
        "unsure",
        follows=True,
    ),
    "retrying": Meaning(
        "rendezvous",
        "{who} had to try again to connect to another rank",
        _INTERFACES,
        "unsure",
        follows=True,
    ),
    "lock_held": Meaning(
        "lock_wait",
        "{who} waited for the lock file `{path}`",
        "Another process holds it, perhaps for a long download, or a killed job left it. If none "
        "is running, delete it. On a shared file system whose locks fail, move the cache.",
        "unsure",
        follows=True,
    ),
    "rendezvous_timeout": Meaning(
        "rendezvous",
        "torchrun's nodes did not all meet at the rendezvous",
        "Check that `--nnodes` nodes start within its timeout, all with the same `--rdzv-id` and "
        "`--rdzv-endpoint`, and that each can reach that endpoint.",
        follows=True,
    ),
    "id_missing": Meaning(
        "collective_mismatch",
        "{who} waited in vain for NCCL's id, which the group's first rank publishes when it "
        "reaches the group's first call",
        "See what the lowest rank of that group was doing instead.",
        "unsure",
        follows=True,
    ),
    "store_timeout": Meaning(
        "rendezvous",
        "{who} waited in vain for a key[, `{key}`,] in the job's store",
        "The rank that sets the key never got there. Take `py-spy dump` of the ranks that logged "
        "no error, and check that all create their groups in the same order.",
        "unsure",
        follows=True,
    ),
    "store_gone": Meaning(
        "rank_exited",
        "{who} lost the job's store, which lives in rank 0 or its launcher",
        _FIRST_TO_END,
        "unsure",
        follows=True,
    ),
    "peer_gone": Meaning(
        "rank_exited",
        "{who} lost the connection to a peer[ at {peer}], which has ended or is cut off",
        _FIRST_TO_END,
        "unsure",
        follows=True,
    ),
    **dict.fromkeys(
        ("dump_signal", "call_failed"),
        Meaning(
            "undetermined",
            "{who} logged that a collective failed or timed out, but these lines do not say which",
            "Give the whole log of all ranks, with its `Watchdog caught` lines, or Flight "
            "Recorder's dumps.",
            "unsure",
            follows=True,
        ),
    ),
}


def explain(faults: Sequence[LoggedFault], follows: bool) -> Iterator[Finding]:
    fell_back = any(fault.kind == "loopback" for fault in faults)
    for kind, meaning in MEANINGS.items():
        alike = [fault for fault in faults if _kind(fault, fell_back) == kind]
        if alike and meaning.follows == follows:
            yield _finding(meaning, alike)


def _kind(fault: LoggedFault, fell_back: bool) -> str:
    values = fault.values
    if fault.kind == "unreachable" and (fell_back or values.get("peer", "").startswith("127.")):
        return "unreachable_loopback"
    if int(values.get("joined", 0)) > int(values.get("expected", 0)):
        return "too_many_joined"
    return fault.kind


def _finding(meaning: Meaning, faults: list[LoggedFault]) -> Finding:
    """Speaks of the peer that most name, of the first error, and of the last count."""
    peers = Counter(fault.values["peer"] for fault in faults if "peer" in fault.values)
    if peers:
        faults = [f for f in faults if f.values.get("peer") == peers.most_common(1)[0][0]]
    known = [fault for fault in faults if fault.rank is not None]
    hosts = list(dict.fromkeys(fault.host for fault in faults if fault.host))
    ranks = [logged_rank(fault) for fault in {fault.rank: fault for fault in known}.values()]
    ordered = faults[::-1] if "joined" in faults[0].values else faults
    values = max(ordered, key=lambda fault: len(fault.values)).values | {"who": "a process"}
    values["signal"] = values.get("signal", "").removeprefix("-")
    if hosts:
        more = [f"{len(hosts) - MOST_HOSTS} more"] * (len(hosts) > MOST_HOSTS)
        values["hosts"] = listing(hosts[:MOST_HOSTS] + more)
        values["who"] = f"{'a process' if len(hosts) == 1 else 'processes'} on {values['hosts']}"
    if ranks and len(ranks) >= len(hosts):
        values["who"] = who(ranks) + (f" on {values['hosts']}" if hosts else "")
    culprits = {rank: party(rank, meaning.doing, None) for rank in ranks if meaning.doing}
    if "member" in values:
        # A group's own numbers are the global ones if it begins at rank 0 and has no gaps.
        member, waiting = int(values["member"]), {rank.number for rank in ranks}
        gapless = waiting and waiting | {member} == set(range(len(waiting) + 1))
        if (gapless or "default" in values) and member not in waiting:
            absent = logged_rank(LoggedFault(kind="", rank=member))
            culprits = {absent: party(absent, "never created the group", None)}
    summary, advice = sentence(_filled(meaning.summary, values)), _filled(meaning.advice, values)
    return Finding(meaning.cause, summary, advice, culprits, meaning.confidence)


def _filled(template: str, values: dict[str, str]) -> str:
    kept = _OPTIONAL.sub(
        lambda part: part[1] if {*_VALUE.findall(part[1])} <= {*values} else "", template
    )
    return _VALUE.sub(lambda name: " ".join(values.get(name[1], "?").split()), kept)
