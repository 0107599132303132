"""Finds loss spikes. Pure."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import median

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ..store.reduction import Points

WINDOW = 32
"""How many earlier losses a loss is judged against; also the fewest steps between two spikes."""
LEAST_HISTORY = 8
DEVIATIONS = 8
LEAST_RISE = 0.2
"""As a share of the usual loss, so that a very smooth curve's ripples do not count."""
_MAD_TO_DEVIATION = 1.4826


@dataclass(frozen=True)
class Spike:
    step: int
    loss: float
    usual: float


def find_spikes(recent: Sequence[float], new: Points, last_spike: int | None) -> Iterator[Spike]:
    """Losses that are not finite, or far above the median of those before them."""
    padding = np.full(WINDOW - len(recent), np.nan)
    losses = np.concatenate([padding, recent, new["value"]])
    windows = sliding_window_view(losses[:-1], len(new))  # A column for each new loss.
    # Two quick tests spare nearly all of the medians.
    lowest = np.fmin.reduce(windows)
    with np.errstate(invalid="ignore", over="ignore"):
        ordinary = new["value"] <= lowest + LEAST_RISE * abs(lowest)
    ordinary |= new["value"] <= np.fmax.reduce(windows[-LEAST_HISTORY:])
    for index in np.flatnonzero(~ordinary):
        step, loss = int(new["step"][index]), float(new["value"][index])
        if last_spike is not None and 0 <= step - last_spike < WINDOW:
            continue
        before = sorted(value for value in windows[:, index].tolist() if math.isfinite(value))
        if len(before) < LEAST_HISTORY:
            continue
        usual = before[len(before) // 2]
        if loss <= usual + LEAST_RISE * abs(usual):
            continue
        deviation = _MAD_TO_DEVIATION * median(abs(value - usual) for value in before)
        if not loss <= usual + DEVIATIONS * deviation:
            last_spike = step
            yield Spike(step, loss, usual)
