"""Frames as the evidence holds them: without the probe's own, and with their source lines."""

import linecache
from collections.abc import Iterable
from typing import Any

from stagewatch.diagnosis.evidence import Frame, HandledException

from ..probe.layout import PACKAGE
from ..probe.sites import is_library
from .probed import Probed

MAX_SOURCE = 300


def is_probe(frame: Frame) -> bool:
    return f"/{PACKAGE}/" in frame.file


def tidy(frames: Iterable[Frame]) -> list[Frame]:
    kept = [frame for frame in frames if not is_probe(frame)]
    for frame in kept:
        if frame.line and not frame.native:
            frame.source = linecache.getline(frame.file, frame.line).strip()[:MAX_SOURCE] or None
    return kept


def site_frames(probed: Probed, site: int) -> list[Frame]:
    return [] if site < 0 else tidy(Frame(*frame) for frame in probed.note(site)["frames"])


def user_frame(frames: list[Frame]) -> Frame | None:
    """The innermost frame outside libraries, or failing that the innermost."""
    own = (frame for frame in frames if not is_library(frame.file))
    return next(own, frames[0] if frames else None)


def handled_exception(described: dict[str, Any]) -> HandledException:
    location = user_frame(tidy(Frame(*frame) for frame in described["frames"]))
    return HandledException(
        summary=described["summary"], traceback=described["traceback"], location=location
    )
