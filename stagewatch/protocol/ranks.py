"""What a node's watchdog knows of its ranks without disturbing them."""

from typing import Literal

from .job import Message

RankState = Literal["starting", "running", "waiting", "frozen", "exited"]


class RankPulse(Message):
    """Times are ages, because clocks differ between machines."""

    rank: int
    pid: int | None = None
    state: RankState = "starting"
    stage: int | None = None
    step: int | None = None
    phase: str | None = None
    seconds_since_progress: float | None = None
    waiting_share: float | None = None
    """The share of recent time that the rank spent blocked in communication, from 0 to 1."""


class Crash(Message):
    """A rank that ended with an error."""

    rank: int
    host: str
    summary: str
    """One line, such as `ValueError: label 17 is out of range` or `killed by SIGKILL`."""
    traceback: str | None = None
    step: int | None = None
    secondary: bool = False
    """True for what follows from another's failure: a lost connection, the launcher's SIGTERM."""
