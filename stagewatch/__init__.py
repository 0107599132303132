"""Stagewatch's public Python API.

Names are imported on first use, so that a training script pays nothing for `import stagewatch`.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from .version import VERSION as __version__

if TYPE_CHECKING:
    from .client import Client
    from .config.problems import SpecError
    from .config.spec import RunSpec
    from .errors import ApiError, ServerUnreachable, StagewatchError
    from .protocol.comparison import Comparison
    from .protocol.views import Event, LogLine, Run, RunMetrics, RunReport, Series
    from .report.model import Report
    from .script import log, phase
    from .stopping import should_stop

__all__ = [
    "ApiError",
    "Client",
    "Comparison",
    "Event",
    "LogLine",
    "Report",
    "Run",
    "RunMetrics",
    "RunReport",
    "RunSpec",
    "Series",
    "ServerUnreachable",
    "SpecError",
    "StagewatchError",
    "__version__",
    "log",
    "phase",
    "should_stop",
]

_MODULES = {
    "client": ["Client"],
    "config.problems": ["SpecError"],
    "config.spec": ["RunSpec"],
    "errors": ["ApiError", "ServerUnreachable", "StagewatchError"],
    "protocol.comparison": ["Comparison"],
    "protocol.views": ["Event", "LogLine", "Run", "RunMetrics", "RunReport", "Series"],
    "report.model": ["Report"],
    "script": ["log", "phase"],
    "stopping": ["should_stop"],
}


def __getattr__(name: str) -> object:
    for module, names in _MODULES.items():
        if name in names:
            return getattr(import_module(f".{module}", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
