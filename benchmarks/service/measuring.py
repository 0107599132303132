"""What the parts share: a fresh server, a loss curve, and clocks."""

import math
import re
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from tests.support.cluster import Cluster

SPIKE_STEP = 31_337
SPIKE = 50.0


def loss(step: int) -> float:
    """A falling, noisy curve with a spike of one step."""
    return SPIKE if step == SPIKE_STEP else 2 + 8 / math.sqrt(step) + 0.05 * math.sin(step**2)


@contextmanager
def fresh_server(**settings: object) -> Iterator[Cluster]:
    with tempfile.TemporaryDirectory() as folder, Cluster(folder, **settings) as cluster:
        yield cluster


def seconds(action: Callable[[], object], repeats: int = 1) -> float:
    """The median."""
    times = []
    for _ in range(repeats):
        began = time.perf_counter()
        action()
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def peak_megabytes(cluster: Cluster) -> float:
    status = Path(f"/proc/{cluster.server.pid}/status").read_text()
    return int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) * 1024 / 1e6
