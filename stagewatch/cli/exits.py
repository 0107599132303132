"""The exit codes that scripts can rely on."""

from enum import IntEnum

from stagewatch.errors import ServerUnreachable, StagewatchError


class ExitCode(IntEnum):
    OK = 0
    FAILED = 1
    """The followed run failed, or `doctor` found a fault."""
    REFUSED = 2
    """Bad arguments or input, or the server said no."""
    UNREACHABLE = 3
    CANCELLED = 4
    PAUSED = 5

    @classmethod
    def of(cls, error: StagewatchError) -> "ExitCode":
        return cls.UNREACHABLE if isinstance(error, ServerUnreachable) else cls.REFUSED
