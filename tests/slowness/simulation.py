"""Profiles of a made-up job whose ranks work, and then meet in a collective."""

import numpy as np

from stagewatch.diagnosis.evidence import Frame, recent_calls
from stagewatch.slowness.evidence import Beat, NodeProfile, Profile, RankProfile, Waited

TORCH = "/env/lib/python3.12/site-packages/torch"
MAIN = Frame("main", "/job/train.py", 50)
STACKS = {
    "model": [
        Frame("forward", f"{TORCH}/nn/modules/linear.py", 125),
        Frame("step", "/job/train.py", 30, "loss = model(batch)"),
        MAIN,
    ],
    "code": [Frame("score", "/job/train.py", 20, "rank_answers(batch)"), MAIN],
    "data": [Frame("__next__", f"{TORCH}/utils/data/dataloader.py", 700), MAIN],
    "saving": [
        Frame("save", f"{TORCH}/serialization.py", 900),
        Frame("keep", "/job/train.py", 40, "torch.save(state, path)"),
        MAIN,
    ],
}
STACKS["collection"] = STACKS["model"]
STACKS["queue"] = STACKS["model"]


def simulate(
    size=4,
    *,
    late=None,
    where="code",
    step=0.2,
    transfer=0.01,
    noise=0.03,
    seconds=10,
    seed=0,
    **more,
):
    """`late` has each rank's extra seconds in a step, or is a function of the rank and the step.

    `where` says what they go to. `more` sets fields of every rank.
    """
    random, count = np.random.default_rng(seed), int(seconds / step) + 1
    base = step * random.uniform(1 - noise, 1 + noise, (size, count))
    extra = np.zeros((size, count))
    for rank in range(size) if callable(late) else late or ():
        extra[rank] = [late(rank, n) for n in range(count)] if callable(late) else late[rank]
    ends = np.cumsum((base + extra).max(axis=0) + transfer)
    count = int(np.searchsorted(ends, seconds)) + 1
    base, extra, ends = base[:, :count], extra[:, :count], ends[:count]
    work, total = base + extra, float(ends[-1])
    entered, worked = np.append(0, ends[:-1]) + work, work.cumsum(axis=1)
    collected = extra.cumsum(axis=1) * (where == "collection")
    table = np.stack([entered, worked, entered - worked, collected], axis=2).round(5).tolist()
    index = list(STACKS).index
    ranks = []
    for rank in range(size):
        beats = [Beat(n, *row, ends[n]) for n, row in enumerate(table[rank])]
        own, added = base[rank].sum(), extra[rank].sum()
        stacks = {index("model"): own}
        stacks[index(where)] = stacks.get(index(where), 0) + added
        waited = Waited(on=range(size), calls=count, seconds=total - own - added, shortest=transfer)
        fields = {"cpu": own + added * (where != "queue"), "queued": added * (where == "queue")}
        ranks.append(
            RankProfile(
                rank=rank,
                seconds=total,
                worked=own + added,
                waits=[waited],
                beat_group="0",
                beats=beats[: recent_calls(size)],
                longest=sorted(work[rank])[-2:],
                collected=collected[rank, -1],
                stacks=stacks,
                **fields | more,
            )
        )
    nodes = [
        NodeProfile(
            host=f"node{first // 8}",
            ranks=ranks[first : first + 8],
            stacks=list(STACKS.values()),
            calls={"/job/train.py:31": count * len(ranks[first : first + 8])},
            elements=1000 * count * len(ranks[first : first + 8]),
        )
        for first in range(0, size, 8)
    ]
    return Profile(world_size=size, nodes=nodes)


def simulate_pipeline(stages, microbatches, forward, start, seconds, slow=None):
    """So many seconds of GPipe, from `start` on. `slow` is a stage that has twice the work."""
    free, passes = [0.0] * stages, [[] for _ in range(stages)]
    while min(free) < start + seconds:
        for order, length in ((range(stages), forward), (range(stages)[::-1], 2 * forward)):
            for _ in range(microbatches):
                ready = 0.0
                for stage in order:
                    began = max(ready, free[stage])
                    ready = free[stage] = began + length * (1 + (stage == slow))
                    passes[stage].append((began, ready))
    ranks = []
    for stage, own in enumerate(passes):
        lengths = (min(end, start + seconds) - max(began, start) for began, end in own)
        seen = sorted(length for length in lengths if length > 0)
        peers = {stage - 1, stage + 1} & {*range(stages)}
        idle = (seconds - sum(seen)) / len(peers)
        waits = [
            Waited(on=[peer], is_transfer=True, calls=len(seen), seconds=idle, shortest=0)
            for peer in peers
        ]
        ranks.append(
            RankProfile(
                rank=stage,
                seconds=seconds,
                worked=sum(seen),
                waits=waits if seen else [],
                longest=seen[-2:],
                stacks={0: sum(seen)},
            )
        )
    return Profile(world_size=stages, nodes=[NodeProfile(ranks=ranks, stacks=[STACKS["model"]])])
