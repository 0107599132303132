"""A sleeping thread that answers what only the rank itself can see.

It needs the GIL, so no part of a diagnosis may depend on an answer.
"""

from __future__ import annotations

import _thread
import contextlib
import os
import signal
import sys
import threading
from typing import Any

from .files import describe, write_whole


def start_responder(stem: str) -> None:
    with contextlib.suppress(FileExistsError):
        os.mkfifo(f"{stem}.ask", 0o600)
    requests = os.open(f"{stem}.ask", os.O_RDWR)
    # Not a threading.Thread: scripts that join every thread they find would wait for it forever.
    _thread.start_new_thread(_serve, (stem, requests))


def _serve(stem: str, requests: int) -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    with contextlib.suppress(OSError):
        while os.read(requests, 64):
            with contextlib.suppress(Exception):
                write_whole(
                    f"{stem}.answer",
                    threads=[(t.ident, t.native_id, t.name) for t in threading.enumerate()],
                    handling=_handled_by_main_thread(),
                    flight_recorder=_flight_recorder(),
                )


def _handled_by_main_thread() -> dict[str, Any] | None:
    # The only view of another thread's exception. Python has it from 3.10, as a triple until 3.12.
    by_thread: dict[int | None, Any] = getattr(sys, "_current_exceptions", dict)()
    handled = by_thread.get(threading.main_thread().ident)
    error = handled[1] if isinstance(handled, tuple) else handled
    return None if error is None else describe(error)


def _flight_recorder() -> list[str]:
    """Flight Recorder has no public reader. Gloo and NCCL each keep a buffer of their own."""
    native = sys.modules.get("torch._C._distributed_c10d")
    dumps = [
        getattr(native, name, None) for name in ("_dump_fr_trace_json", "_dump_nccl_trace_json")
    ]
    return [dump().decode(errors="replace") for dump in dumps if dump]
