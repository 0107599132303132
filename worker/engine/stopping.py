"""The reasons to stop early, as one rank sees them. The ranks agree on them at a step's end."""

import time
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class StopRequests:
    stop_file: Path
    minutes: float | None
    started: float
    """When the attempt began, by `time.monotonic`."""

    def asked(self) -> bool:
        return self.stop_file.exists()

    def out_of_time(self) -> bool:
        return self.minutes is not None and time.monotonic() - self.started >= 60 * self.minutes
