"""Points as arrays, and fewer of them with every spike kept."""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

POINT = np.dtype([("step", "<i8"), ("time", "<f8"), ("value", "<f8")])
Points: TypeAlias = NDArray[np.void]
"""Of `POINT`, with rising steps."""


def make_points(steps: Sequence[int], times: Sequence[float], values: Sequence[float]) -> Points:
    points = np.empty(len(steps), POINT)
    points["step"], points["time"], points["value"] = steps, times, values
    return in_order(points)


def in_order(points: Points) -> Points:
    """Sorted by step. Of the points of one step, the last counts."""
    if (points["step"][1:] > points["step"][:-1]).all():
        return points
    backwards = points[::-1]
    return backwards[np.unique(backwards["step"], return_index=True)[1]]


def reduce_points(points: Points, limit: int) -> Points:
    """At most `limit` points: the two ends, and the extremes of each equal stretch of steps."""
    if len(points) <= limit:
        return points
    ends = [0, len(points) - 1] if limit >= 4 else []
    stretches = (limit - len(ends)) // 2
    steps = points["step"]
    edges = np.linspace(steps[0], steps[-1], stretches, endpoint=False)
    starts = np.unique(np.searchsorted(steps, edges))
    sizes = np.diff(starts, append=len(points))
    # As the lowest of all, a value that is not finite is kept, and hides no finite peak.
    height = np.where(np.isfinite(points["value"]), points["value"], -np.inf)
    kept = [np.array(ends, np.intp)]
    for extreme in (np.minimum, np.maximum):
        hits = np.flatnonzero(height == np.repeat(extreme.reduceat(height, starts), sizes))
        kept.append(hits[np.searchsorted(hits, starts)])
    return points[np.unique(np.concatenate(kept))]
