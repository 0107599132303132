"""Reports of several shapes."""

from stagewatch.report.model import (
    ComparedCall,
    Party,
    Report,
    ShownException,
    StackFrame,
    StackGroup,
    Wait,
)


def report(**fields):
    verdict = {"cause": "rank_frozen", "confidence": "likely", "summary": "S.", "advice": "A."}
    return Report(**verdict | fields)


def frames(function, source):
    library = [
        StackFrame(function=f"wrapper_{n}", file="torch/distributed/c10d_logger.py", line=80 + n)
        for n in range(7)
    ]
    return [
        *library,
        StackFrame(function=function, file="train.py", line=41, source=source, kind="user"),
        StackFrame(function="<module>", file="train.py", line=90, source="main()", kind="user"),
    ]


def mismatch():
    """Rank 2 of 4 calls a barrier while the others reduce."""
    others, line = [0, 1, 3], "train.py:41 in save"
    return report(
        status="confirmed",
        cause="collective_mismatch",
        confidence="proven",
        summary="Rank 2 called barrier where ranks 0, 1, 3 called all_reduce.",
        advice="Call `dist.barrier()` on every rank, or on none.",
        step=12,
        stalled_seconds=75,
        culprits=[Party(rank=2, host="node-1", pid=77, location=line, source="dist.barrier()")],
        victims=[Party(rank=rank, host="node-1", doing="in all_reduce") for rank in others],
        waits=[
            Wait(ranks=others, on=[2], call="all_reduce"),
            Wait(ranks=[2], on=others, call="barrier"),
        ],
        mismatch=[
            ComparedCall(ranks=[2], op="barrier", seq=13, dtype="float32", location=line),
            ComparedCall(ranks=others, op="all_reduce", seq=13, numel=1024, dtype="float32"),
        ],
        stacks=[
            StackGroup(ranks=others, frames=frames("step", "dist.all_reduce(loss)")),
            StackGroup(ranks=[2], culprit=True, frames=frames("save", "dist.barrier()")),
            StackGroup(ranks=[0], idle=True, frames=[StackFrame(function="idler", file="a.py")]),
        ],
    )


def pipeline(stages, width):
    """Each rank waits for its peer in the next stage, and the last stage for its first rank."""
    last = (stages - 1) * width
    calls = {rank: f"recv from rank {rank + width}" for rank in range(last)}
    calls |= dict.fromkeys(range(last + 1, last + width), "all_reduce")
    waits = [Wait(ranks=[rank], on=[rank + width], call=calls[rank]) for rank in range(last)]
    return report(
        culprits=[Party(rank=last, stage=stages - 1, doing="stopped by a signal")],
        victims=[
            Party(rank=rank, stage=rank // width, host=f"node-{rank // 8}", doing=f"in {call}")
            for rank, call in calls.items()
        ],
        waits=[
            *waits,
            Wait(ranks=list(range(last + 1, last + width)), on=[last], call="all_reduce"),
        ],
        stacks=[StackGroup(ranks=[rank], frames=frames(f"f{rank}", "x")) for rank in range(100)],
    )


def filled_with(text):
    """Every field that comes from a job holds the text."""
    party = Party(rank=0, host=text, location=text, source=text, doing=text)
    frame = StackFrame(function=text, file=text, source=text, kind="user", locals={text: text})
    return report(
        summary=text,
        advice=text,
        culprits=[party],
        victims=[party.model_copy(update={"rank": 1})],
        waits=[Wait(ranks=[1], on=[0], call=text)],
        mismatch=[ComparedCall(ranks=[0], op=text, group=text, dtype=text, source=text)],
        stacks=[StackGroup(ranks=[0], thread=text, frames=[frame])],
        exceptions=[ShownException(ranks=[0], summary=text, traceback=text)],
        notes=[text],
        logs={0: [text]},
    )
