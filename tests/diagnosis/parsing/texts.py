"""Dumps and log lines in the forms that py-spy, faulthandler and torch write them."""

from stagewatch.diagnosis.diagnose import diagnose
from stagewatch.diagnosis.parsing.read import read_evidence

C10D = "torch/distributed/distributed_c10d.py"
OUTER = [("train", "train.py", 90), ("<module>", "train.py", 120)]
IN_ALL_REDUCE = [("all_reduce", C10D, 2810), ("step", "train.py", 61), *OUTER]
IN_BARRIER = [("barrier", C10D, 4640), ("save", "train.py", 75), *OUTER]
IN_LOADER = [
    ("wait", "threading.py", 331),
    ("get", "queue.py", 180),
    ("__next__", "torch/utils/data/dataloader.py", 708),
    ("step", "train.py", 55),
    *OUTER,
]
ON_OWN_LINE = [("step", "train.py", 64), *OUTER]
FEEDER = [
    ("wait", "threading.py", 327),
    ("_feed", "multiprocessing/queues.py", 231),
    ("_bootstrap_inner", "threading.py", 1045),
]
STUCK_LOADER = [IN_ALL_REDUCE, IN_ALL_REDUCE, IN_LOADER, IN_ALL_REDUCE]


def frame_lines(frames):
    return "".join(f"    {function} ({file}:{line})\n" for function, file, line in frames)


def py_spy(pid, frames, status="idle", command="python train.py", parent=None):
    child_of = f"Parent Process {parent}: python\n" if parent else ""
    return (
        f"Process {pid}: {command}\nPython v3.11.7 (/usr/bin/python3.11)\n{child_of}\n"
        f'Thread {pid} ({status}): "MainThread"\n{frame_lines(frames)}'
        f'Thread {pid + 500} (idle): "QueueFeederThread"\n{frame_lines(FEEDER)}'
    )


def faulthandler(number, frames):
    def lines(stack):
        return "".join(f'  File "{file}", line {line} in {name}\n' for name, file, line in stack)

    return (
        f"Thread 0x00007f{number:02}aa000640 (most recent call first):\n{lines(FEEDER)}\n"
        f"Current thread 0x00007f{number:02}bb000740 (most recent call first):\n{lines(frames)}"
    )


def prefixed(prefix, text):
    return "".join(f"{prefix}{line}\n" for line in text.splitlines())


def timeout(rank, op="ALLREDUCE", numel=4096, seq=812, local=None):
    return (
        f"[rank{rank}]:[E314 09:26:53.589793238 ProcessGroupNCCL.cpp:632] "
        f"[Rank {rank if local is None else local}] Watchdog caught collective operation timeout: "
        f"WorkNCCL(SeqNum={seq}, OpType={op}, NumelIn={numel}, NumelOut={numel}, "
        "Timeout(ms)=600000) ran for 600031 milliseconds before timing out.\n"
    )


def report_on(*texts):
    return diagnose(read_evidence((f"input-{i}", text) for i, text in enumerate(texts)))
