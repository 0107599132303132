"""One profile as numbers: each rank's work, in all and between the collectives of the whole job.

A rank that is late because it waited for another has not worked more than its peers. So work
finds the culprit through any chain of groups and stages, and needs no common clock.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import median, median_low

import numpy as np
from numpy.typing import NDArray

from stagewatch.report.model import TimeSplit

from .activities import Activities, Activity
from .evidence import GpuLoad, NodeProfile, Profile, RankProfile

Numbers = NDArray[np.float64]
FEWEST_BEATS = 4
FEWEST_CALLS = 10
"""On each rank, for a job that has no collective of all its ranks."""
LEAST_EXCESS = 0.10
"""The share of the time that a late rank works beyond its peers."""
TRANSFERS_AHEAD = 2
"""By so many for each further stage, a stage of an even pipeline may outrun the others."""


@dataclass(frozen=True)
class Rounds:
    """Seconds from beat to beat, with a row for each rank."""

    seconds: float
    worked: Numbers
    waited: Numbers
    collected: Numbers

    def gain(self, worked: Numbers) -> float:
        """The share of the time that the job would save if its ranks worked only so long."""
        return float((self.worked.max(axis=0) - worked.max(axis=0)).sum() / self.seconds)


class Timing:
    def __init__(self, profile: Profile, activities: Activities) -> None:
        self.profile = profile
        self._activities = activities
        self._by_node: dict[int, list[Activity]] = {}
        self.nodes: dict[int, NodeProfile] = {
            rank.rank: node for node in profile.nodes for rank in node.ranks
        }
        self.ranks: dict[int, RankProfile] = dict(
            sorted({rank.rank: rank for node in profile.nodes for rank in node.ranks}.items())
        )
        self.members = [number for number, rank in self.ranks.items() if rank.waits]
        """The ranks that communicated."""
        self.on_device = any(rank.on_device for rank in self.ranks.values())
        self.untimed = any(rank.untimed for rank in self.ranks.values())

    @cached_property
    def rounds(self) -> Rounds | None:
        ranks = [self.ranks[number] for number in self.members]
        if len({rank.beat_group for rank in ranks}) != 1:
            return None
        common = set.intersection(*({beat.seq for beat in rank.beats} for rank in ranks))
        if len(common) < FEWEST_BEATS:
            return None
        table = np.array(
            [[*{b.seq: b[1:5] for b in rank.beats if b.seq in common}.values()] for rank in ranks]
        )
        time, worked, waited, collected = np.diff(table, axis=1).transpose(2, 0, 1)
        seconds = float(np.median(time.sum(axis=1)))
        covers = seconds > ranks[0].seconds / 2
        return Rounds(seconds, worked, waited, collected) if covers else None

    @cached_property
    def is_enough(self) -> bool:
        """Whether it has seen so much of the job that its ranks can be compared."""
        calls = [sum(waited.calls for waited in self.ranks[n].waits) for n in self.members]
        if len(calls) < 2:
            return False
        return self.rounds is not None or (min(calls) >= FEWEST_CALLS and not self._cuts_bubble())

    def _cuts_bubble(self) -> bool:
        """Whether a stage may seem late just because the profile has only a part of a step."""
        busiest = max(self.work, key=self.work.__getitem__)
        stages = [self.ranks[number] for number in self.chain({busiest}) & self.ranks.keys()]
        transfers = [[waited for waited in stage.waits if waited.is_transfer] for stage in stages]
        calls = median(max((waited.calls for waited in own), default=0) for own in transfers)
        idle = max(sum(waited.seconds for waited in own) for own in transfers) / self.seconds
        head_start = min(idle, TRANSFERS_AHEAD * (len(stages) - 1) / max(calls, 1))
        return LEAST_EXCESS <= self.work[busiest] - median_low(self.work.values()) <= head_start

    def chain(self, ranks: set[int]) -> set[int]:
        """With all that transfers lead to from them."""
        chain = set(ranks)
        for member in (queue := list(ranks)):
            new = {w.on[0] for w in self.ranks[member].waits if w.is_transfer and w.on} - chain
            chain |= new
            queue += new & self.ranks.keys()
        return chain

    @property
    def seconds(self) -> float:
        return max(rank.seconds for rank in self.ranks.values())

    @cached_property
    def work(self) -> dict[int, float]:
        """Each member's share of the time."""
        if rounds := self.rounds:
            shares = rounds.worked.sum(axis=1) / rounds.seconds
            return dict(zip(self.members, shares.tolist(), strict=True))
        return {number: self.share(number, "worked") for number in self.members}

    def share(self, rank: int, field: str) -> float:
        return float(getattr(self.ranks[rank], field) / self.ranks[rank].seconds)

    def gain_without(self, culprits: Collection[int]) -> float:
        """If the culprits were no later than the others."""
        others = [number not in culprits for number in self.members]
        if not any(others):
            return 0.0
        if self.rounds:
            return self.rounds.gain(self.rounds.worked[others])
        work = np.array(list(self.work.values()))
        level = np.median(work[others]) if self.on_device else work[others].max()
        return float(work.max() - level)

    def gpu(self, rank: int) -> GpuLoad | None:
        return next((gpu for gpu in self.nodes[rank].gpus if rank in gpu.ranks), None)

    def activities(self, rank: int, helpers: bool = False) -> Iterator[tuple[Activity, float]]:
        """What the rank does when it does not wait, and each one's share of the time."""
        node, own = self.nodes[rank], self.ranks[rank]
        if id(node) not in self._by_node:
            self._by_node[id(node)] = [self._activities.of(s, self.on_device) for s in node.stacks]
        known = self._by_node[id(node)]
        for index, seconds in (own.helpers if helpers else own.stacks).items():
            if 0 <= index < len(known):
                yield known[index], seconds / own.seconds

    @cached_property
    def split(self) -> list[TimeSplit]:
        """Communication is the part of a wait that even the last rank to arrive has."""
        least: dict[Sequence[int], float] = defaultdict(lambda: 1.0)
        for rank in self.ranks.values():
            for waited in rank.waits:
                if not waited.is_transfer:
                    least[waited.on] = min(least[waited.on], waited.seconds / rank.seconds)
        if rounds := self.rounds:
            for members in least:
                if len(members) == self.profile.world_size:
                    in_beats = rounds.waited.sum(axis=1).min() - rounds.waited.min(axis=0).sum()
                    least[members] = max(0.0, least[members] - in_beats / rounds.seconds)
        return [self._split(rank, least) for rank in self.ranks.values()]

    def _split(self, rank: RankProfile, least: dict[Sequence[int], float]) -> TimeSplit:
        work = min(1.0, max(0.0, rank.worked / rank.seconds))
        needed = sum(
            w.calls * w.shortest / rank.seconds if w.is_transfer else least[w.on]
            for w in rank.waits
        )
        kinds: dict[str, float] = defaultdict(float)
        for activity, share in self.activities(rank.rank):
            kinds[activity.kind] += share
        communication, data = min(needed, 1 - work), min(kinds["data"], work)
        saving = min(kinds["saving"], work - data)
        if rank.untimed:  # What every rank spends behind open calls is mostly computing.
            work, communication = work + communication, 0
        return TimeSplit(
            rank=rank.rank,
            stage=rank.stage,
            compute=round(work - data - saving, 3),
            communication=round(communication, 3),
            waiting=round(1 - work - communication, 3),
            data=round(data, 3),
            saving=round(saving, 3),
        )


def mean(values: Iterable[float]) -> float:
    listed = list(values)
    return sum(listed) / len(listed) if listed else 0.0


def mean_share(timings: Iterable[Timing], ranks: Collection[int], field: str) -> float:
    return mean(t.share(rank, field) for t in timings for rank in ranks if rank in t.ranks)
