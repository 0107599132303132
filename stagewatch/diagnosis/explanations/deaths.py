"""Why a job died in communication. The graph is that of the moment before."""

from dataclasses import replace

from ..findings import Finding
from ..graph import Block, WaitGraph
from ..job import Job, Rank
from ..phrases import at, at_line, line_of, party, sentence, subject, who
from . import awaited_ranks, deadlocks, exceptions
from .advice import ADVICE


def explain(graph: WaitGraph, dead: Job) -> list[Finding]:
    """In a healthy job too, some rank is always behind. So only a timeout shows that it was late,
    and a rank's own error explains all but calls that differ."""
    deaths = {rank.evidence.death for rank in dead.ranks}
    if "own" in deaths and not any(block.mismatch for block in graph.blocks):
        return []
    sinks = {n: sink for n, sink in graph.sinks().items() if sink[0].condition == "live"}
    if "timeout" not in deaths:
        sinks = {n: sink for n, sink in sinks.items() if sink[0].has_finished}
    late = [s for s in sinks.values() if not (s[0].has_finished or s[0].main.frames)]
    for rank, _ in late:
        del sinks[rank.number]
    findings = [*deadlocks.explain(graph), *awaited_ranks.explain(graph, sinks)]
    if late:
        findings.append(_of_late([rank for rank, _ in late], late[0][1]))
    return [replace(f, proof="none", notes=[_ending(dead), *f.notes]) for f in findings]


def _of_late(ranks: list[Rank], block: Block) -> Finding:
    waiter, call = block.waiters[0]
    lines = {rank: line_of(rank, rank.calls[-1]) if rank.calls else None for rank in ranks}
    summary = sentence(
        f"{who(ranks)} had not reached {block.name}{at(line_of(waiter, call))} when "
        f"{who([rank for rank, _ in block.waiters])} stopped waiting for it"
    )
    if line := lines[ranks[0]]:
        summary += f" The last call of {who(ranks[:1])} was{at_line(line)}."
    return Finding(
        "slow_code",
        summary,
        f"{ADVICE['slow_code']} Give `init_process_group` a longer `timeout`: the job then lives "
        "long enough for its stacks to be taken.",
        {rank: party(rank, "late, somewhere after this call", lines[rank]) for rank in ranks},
    )


def _ending(dead: Job) -> str:
    failed = [rank for rank in dead.ranks if rank.evidence.death in ("timeout", "communication")]
    errors = [error for rank in failed if (error := rank.evidence.exception)]
    error = next(filter(exceptions.is_consequence, errors), None)
    quoted = f" ({exceptions.quoted(error)})" if error else ""
    died = sentence(f"{subject(failed, 'has', 'have')} died in communication{quoted}")
    return f"{died} Which rank fails first says nothing about whose fault it is."
