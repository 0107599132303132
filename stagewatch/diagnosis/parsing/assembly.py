"""Sorts dumped processes into ranks and their children, and finds the ranks' numbers."""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from pathlib import PurePosixPath

from stagewatch.errors import StagewatchError
from stagewatch.redaction import redact_command

from .. import frames as stack
from ..activity import is_loader_worker, waits_for_loader
from ..evidence import NodeEvidence, Process, RankEvidence
from ..group_members import MAX_RANKS
from ..job import main_thread, main_threads, newest_threads
from .dumps import Dump
from .headings import host_in, rank_in
from .sources import NAMESAKE

MOST_PROCESSES = 65_536
NOT_A_RANK = re.compile(
    r"torch/distributed/(?:run|launch)\.py:|torch/distributed/elastic/agent/"
    r"|torch/multiprocessing/spawn\.py:join$|deepspeed/launcher/|accelerate/commands/launch\.py:"
    r"|multiprocessing/(?:resource_tracker|forkserver)\.py:main$|wandb/sdk/service/"
    r"|torch/_inductor/compile_worker/__main__\.py:"
)
_LOCAL_RANK = re.compile(r"--local[_-]rank[= ](\d{1,6})\b")


class Dumped:
    """A process, with every dump of it."""

    def __init__(self, source: str, dump: Dump) -> None:
        self.source = source
        self.label = dump.label._replace(host=dump.label.host or host_in(source))
        command = dump.command and redact_command(dump.command.split())
        self.process = Process(
            pid=dump.pid, parent=dump.parent, command=command, stack_error=dump.error
        )
        self.children: list[Process] = []

    @property
    def place(self) -> Hashable:
        """Where its pid means one process."""
        return self.source, self.label.host, self.label.task


def assemble(dumps: Sequence[tuple[str, Dump]], name_files: bool) -> list[NodeEvidence]:
    """Takes each dump with the name of its source."""
    if not any(thread.frames for _, dump in dumps for thread in dump.threads):
        return []
    if (count := sum(1 + len(dump.copies) for _, dump in dumps)) > MOST_PROCESSES:
        raise StagewatchError(
            f"the input holds {count:,} dumps, and the limit is {MOST_PROCESSES:,}; "
            "give one dump of each rank"
        )
    ranks = _adopt_children([p for p in _processes(dumps) if not _is_bystander(p.process)])
    nodes: dict[str | None, NodeEvidence] = defaultdict(NodeEvidence)
    numbered: dict[int, RankEvidence] = {}
    for dumped, number in zip(ranks, _numbers(ranks), strict=True):
        if number in numbered:
            _add_to(numbered[number], dumped)
            continue
        rank = RankEvidence(rank=number, process=dumped.process, children=dumped.children)
        rank.file = dumped.source if name_files else None
        if number is not None:
            numbered[number] = rank
        nodes[dumped.label.host].host = dumped.label.host
        nodes[dumped.label.host].ranks.append(rank)
    return list(nodes.values())


def _processes(dumps: Sequence[tuple[str, Dump]]) -> list[Dumped]:
    processes: dict[Hashable, Dumped] = {}
    for source, dump in dumps:
        dump.find_main()
        if not dump.error and not any(thread.frames for thread in dump.threads):
            continue
        key = source, dump.label, dump.pid or dump.address or len(processes)
        processes.setdefault(key, Dumped(source, dump)).process.samples.append(dump.threads)
        for label in dump.copies:
            copy = processes[len(processes)] = Dumped(source, Dump(label))
            copy.process.samples.append([main_thread(dump.threads)])
    return list(processes.values())


def _is_bystander(process: Process) -> bool:
    """Whether it is a launcher or a library's helper. Their forks run the user's code."""
    frames = main_thread(newest_threads(process)).frames
    return not is_loader_worker(process) and stack.shows(NOT_A_RANK, stack.called_by_user(frames))


def _adopt_children(processes: list[Dumped]) -> list[Dumped]:
    """The ranks. A process is a child if its parent is a rank, or if it loads data."""
    by_pid: dict[Hashable, Dumped] = {
        (p.place, p.process.pid): p for p in processes if p.process.pid is not None
    }
    ranks: list[Dumped] = []
    children: list[tuple[Dumped, Dumped | None]] = []
    for dumped in processes:
        parent = by_pid.get((dumped.place, dumped.process.parent))
        communicates = stack.communication(main_thread(newest_threads(dumped.process)).frames)
        if is_loader_worker(dumped.process) or (parent and not communicates):
            children.append((dumped, parent))
        else:
            ranks.append(dumped)
    # A parent whose child communicates only launched the ranks.
    launchers = {id(by_pid.get((p.place, p.process.parent))) for p in ranks}
    ranks += [child for child, parent in children if parent and id(parent) in launchers]
    ranks = [rank for rank in ranks if id(rank) not in launchers]
    if not ranks:
        return processes
    labelled = {rank.label.rank: rank for rank in ranks}
    labelled.pop(None, None)
    loading = [r for r in ranks if waits_for_loader(main_thread(newest_threads(r.process)).frames)]
    for child, parent in children:
        parent = parent or labelled.get(child.label.rank) or (loading or ranks)[0]
        parent.children.append(child.process)
    return ranks


def _numbers(ranks: list[Dumped]) -> list[int | None]:
    stated = _stated(ranks)
    if any(number is not None for number in stated) and not _count_by_node(ranks, stated):
        return [number if number is not None and number < MAX_RANKS else None for number in stated]
    tasks = [rank.label.task for rank in ranks]
    if None not in tasks and len(set(tasks)) == len(ranks):
        return tasks
    found = (_LOCAL_RANK.search(rank.process.command or "") for rank in ranks)
    local: list[int | None] = [int(match[1]) for match in found if match]
    one_node = len({rank.label.host for rank in ranks}) == 1
    return local if one_node and len(set(local)) == len(ranks) > 1 else [None] * len(ranks)


def _count_by_node(ranks: list[Dumped], numbers: list[int | None]) -> bool:
    """Whether a number stands for several processes, as when each node has its own `rank0.txt`."""
    first: dict[int, Dumped] = {}
    for rank, number in zip(ranks, numbers, strict=True):
        other = rank if number is None else first.setdefault(number, rank)
        pids = {rank.process.pid, other.process.pid} - {None}
        namesakes = rank.source != other.source and _base(rank.source) == _base(other.source)
        if rank.label.host != other.label.host or (namesakes and len(pids) > 1):
            return True
        if namesakes and NAMESAKE.search(rank.source):
            return True
    return False


def _base(source: str) -> str:
    return PurePosixPath(NAMESAKE.sub("", source)).name


def doubts(nodes: Sequence[NodeEvidence]) -> Iterator[str]:
    """Containers give their processes the same pids, so two dumps of one may be of two."""
    for rank in (rank for node in nodes for rank in node.ranks if rank.process.pid):
        if len({stack.outline(thread.frames) for thread in main_threads(rank.process)}) > 1:
            yield (
                f"Process {rank.process.pid} has several different stacks, which were read as one "
                "process at several moments. If they come from several nodes, put a line such as "
                "`node 2:` above each node's dumps."
            )
            return


def _stated(ranks: list[Dumped]) -> list[int | None]:
    """A number that the files of all processes share is the run's, as in `sweep_rank8/`."""
    per_source = Counter(rank.source for rank in ranks)
    named = {source: rank_in(source) for source, count in per_source.items() if count == 1}
    pids = {rank.process.pid for rank in ranks if rank.source in named} - {None}
    if len(pids) > 1 and len(set(named.values())) == 1:
        named = {}
    return [named.get(r.source) if r.label.rank is None else r.label.rank for r in ranks]


def _add_to(rank: RankEvidence, dumped: Dumped) -> None:
    """Another dump under the same rank's name: a later one, or a child's."""
    if None in (rank.process.pid, dumped.process.pid) or rank.process.pid == dumped.process.pid:
        rank.process.samples += dumped.process.samples
    else:
        rank.children.append(dumped.process)
    rank.children += dumped.children
