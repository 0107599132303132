"""Follows the communication that the probe cannot count: CUDA graphs, and compiled transfers."""

from __future__ import annotations

import functools
from typing import Any

import torch

from . import operators
from .groups import Groups
from .operators import Proceed
from .rank import Rank


def hook_unseen(rank: Rank, groups: Groups) -> None:
    accelerator = getattr(torch, "accelerator", None)
    for graph in filter(None, (torch.cuda.CUDAGraph, getattr(accelerator, "Graph", None))):
        operators.patch(graph, "capture_begin", functools.partial(_begin_capture, rank))
        operators.patch(graph, "capture_end", functools.partial(_end_capture, rank))
        operators.patch(graph, "replay", functools.partial(_replay, rank))
    for transfer in operators.functional_transfers():
        operators.intercept(transfer, functools.partial(_transfer, rank, groups))


def _begin_capture(rank: Rank, proceed: Proceed, args: Any) -> Any:
    rank.captures.begin(id(args[0]))
    try:
        return proceed(*args)
    except BaseException:
        rank.captures.end(id(args[0]))
        raise


def _end_capture(rank: Rank, proceed: Proceed, args: Any) -> Any:
    try:
        return proceed(*args)
    finally:
        rank.captures.end(id(args[0]))


def _replay(rank: Rank, proceed: Proceed, args: Any) -> Any:
    """A graph may hold all of a step's calls, so its replay is progress."""
    rank.safely(rank.ring.advance)
    return proceed(*args)


def _transfer(rank: Rank, groups: Groups, proceed: Proceed, args: Any) -> Any:
    rank.safely(groups.miss_call, operators.group_name(args[-1]))
    return proceed(*args)
