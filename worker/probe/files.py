"""The probe's small JSON files."""

from __future__ import annotations

import json
import os
import time
import traceback
from typing import Any

MAX_SUMMARY = 500
MAX_TRACEBACK = 20_000


def write_whole(path: str, **content: Any) -> None:
    """Write a file that a reader sees whole or not at all."""
    with open(f"{path}.part", "w") as part:
        json.dump({"time": time.monotonic(), **content}, part)
    os.replace(f"{path}.part", path)


def summarize(error: BaseException) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}".removesuffix(": ")[:MAX_SUMMARY]


def describe(error: BaseException) -> dict[str, Any]:
    text = "".join(traceback.format_exception(type(error), error, error.__traceback__))
    frames = [
        (frame.f_code.co_name, frame.f_code.co_filename, line)
        for frame, line in traceback.walk_tb(error.__traceback__)
    ]
    return {
        "summary": summarize(error),
        "traceback": text[-MAX_TRACEBACK:],
        "frames": frames[::-1],
    }
