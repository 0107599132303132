"""What to do about each cause."""

from stagewatch.report.model import Cause

RECURS = "A restart will probably hang again."
STORE_KEY = (
    "A read from the store waits until some rank sets that key. Set the key on every path, also "
    "when there is nothing to share, or look first with `store.check`."
)
SLOW_WORK = (
    "If this is slow work that will end, wrap it in "
    '`with stagewatch.phase("name", patience=SECONDS):`.'
)

ADVICE: dict[Cause, str] = {
    "hidden_exception": (
        "Fix the exception; the hang only follows from it. Keep barriers and other collectives "
        "out of `except` and `finally` blocks, so that a failing rank exits and prints its error."
    ),
    "collective_mismatch": (
        f"Every rank of a group must make the same collectives in the same order. {RECURS}"
    ),
    "p2p_mismatch": (
        "Sends and receives pair up by their order alone. Make both ends agree on how many "
        "tensors pass, and on each one's shape and type: usually one end sends or expects an "
        f"extra tensor, or missed a change of shape. {RECURS}"
    ),
    "wait_cycle": (
        "One of these ranks skipped a call, or makes its calls in another order than the rest. "
        "Give every receive its send, use groups in the same order on all ranks, and exchange "
        f"both ways with `batch_isend_irecv`. {RECURS}"
    ),
    "data_stall": (
        "To find a bad sample, run with local variables in the report. `DataLoader(timeout=...)` "
        "turns such a stall into an error."
    ),
    "io_stall": f"Check the file system or server that the line uses, from that host. {SLOW_WORK}",
    "lock_wait": "Find what holds the lock. The report has the stacks of the other threads.",
    "busy_loop": (
        "Look at that line for a loop that cannot end, or an input that takes far longer than "
        f"the others. {SLOW_WORK}"
    ),
    "waiting_for_input": (
        "Remove the `breakpoint()` or `input()`. To debug one rank of a job, use "
        "`torch.distributed.breakpoint(rank)`."
    ),
    "slow_code": f"See why the job is held up there, and what the line waits for. {SLOW_WORK}",
    "rendezvous": (
        "Check that every node started, with the same MASTER_ADDR, MASTER_PORT and world size."
    ),
    "rank_frozen": (
        "SIGSTOP comes from a debugger, a profiler, Ctrl-Z or the scheduler. "
        "Run `kill -CONT PID` on the frozen rank's host, or restart from the last checkpoint."
    ),
    "rank_exited": (
        "Read the last log lines, and after a SIGKILL look in `dmesg` for the out-of-memory "
        "killer. Then restart from the last checkpoint."
    ),
    "node_lost": (
        "Check the power, network and worker of each such node, and restart from the last "
        "checkpoint on others."
    ),
    "transport_stall": (
        "The calls agree, so suspect the network or a GPU: look for Xid errors in `dmesg` and for "
        "links that are down, and run with `NCCL_DEBUG=INFO`. A restart often helps, on other "
        "nodes if it happens again."
    ),
}

UNDER_WATCH = (
    "Running the job under `stagewatch watch` records each rank's calls, which decides it."
)
