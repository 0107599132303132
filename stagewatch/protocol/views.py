"""What the HTTP API returns to people and their programs."""

from datetime import datetime
from typing import Any, Generic, Literal, TypeVar

from pydantic import ConfigDict, Field

from stagewatch.report.model import Report, StackGroup

from .job import Message
from .ranks import RankState

RunState = Literal[
    "queued",
    "starting",
    "running",
    "stalled",
    "stopping",
    "paused",
    "succeeded",
    "failed",
    "cancelled",
]
FINISHED_STATES: frozenset[RunState] = frozenset({"succeeded", "failed", "cancelled"})
RESTING_STATES: frozenset[RunState] = FINISHED_STATES | {"paused"}
ON_SLOTS: tuple[RunState, ...] = ("starting", "running", "stalled", "stopping")
Role = Literal["admin", "user", "viewer", "worker"]

Item = TypeVar("Item")


class Page(Message, Generic[Item]):
    # To look for the docstrings of each kind of page, pydantic would search every module.
    model_config = ConfigDict(use_attribute_docstrings=False)

    items: list[Item]
    next: str | None = Field(default=None, description="Pass it as `cursor` for the next page.")


class FieldError(Message):
    field: str
    """A dotted path, such as `trainer.model.heads`."""
    message: str
    """What is wrong, and how to fix it."""


class Problem(Message):
    """An error, as in RFC 9457."""

    type: str = "about:blank"
    title: str
    status: int
    detail: str
    errors: list[FieldError] = Field(default_factory=list)


class Goodput(Message):
    """Where a run's time on its slots went, in seconds."""

    training: float = 0
    stalled: float = 0
    restarting: float = 0
    redone: float = 0


class Usage(Goodput):
    """An owner's time on slots. The goodput's parts are here in slot-seconds too."""

    owner: str
    slot_seconds: float = 0
    slots: int = 0
    """Those that the owner's runs hold now."""
    max_slots: int | None = None
    max_priority: int | None = None


class Stall(Message):
    since: datetime
    """When the run last made progress."""
    ends_at: datetime | None = None
    """When the watchdog will end the attempt if nothing changes. Null while it would not."""


class StoredVersion(Message):
    name: str
    version: int


class Run(Message):
    id: str
    name: str
    owner: str
    team: str | None = None
    """That of the token that submitted it. Its members may control the run."""
    tags: list[str] = Field(default_factory=list)
    notes: str | None = None
    config: StoredVersion | None = None
    """The stored config that it was made from."""
    curriculum: StoredVersion | None = None
    """The stored curriculum that it was made from. `spec` shows any override of it."""
    state: RunState
    reason: str | None = None
    attempt: int
    step: int
    total_steps: int | None = None
    seconds_left: float | None = None
    stall: Stall | None = None
    """While the run is stalled."""
    latest: dict[str, float] = Field(default_factory=dict)
    """The newest value of each metric."""
    loss_name: str | None = None
    """The metric that is its training loss, such as `loss` or `train/loss`."""
    goodput: Goodput = Field(default_factory=Goodput)
    ranks: int = 1
    dedicated: bool = False
    """Only workers that were started for this run take it."""
    external: bool = False
    """`watch --server` runs it. Its spec has neither a trainer nor a script."""
    command: str | None = None
    """Of an external run, with secrets masked."""
    spec: dict[str, Any]
    """The resolved spec, with secret environment values masked."""
    created_at: datetime
    finished_at: datetime | None = None


class Attempt(Message):
    number: int
    workers: list[str]
    first_step: int | None = None
    """The step that it continued after."""
    last_step: int | None = None
    result: str | None = None
    reason: str | None = None
    started_at: datetime
    ended_at: datetime | None = None


class Event(Message):
    id: int
    time: datetime
    kind: str
    level: Literal["info", "warning", "error"]
    message: str
    actor: str | None = None
    attempt: int | None = None
    step: int | None = None
    data: dict[str, Any] = Field(default_factory=dict)


class Series(Message):
    """NaN and the infinities travel as the strings "NaN", "Infinity" and "-Infinity"."""

    steps: list[int]
    values: list[float]
    times: list[float]
    """Seconds since the epoch."""
    tokens: list[float] | None = None
    """With `x=tokens`, for a run that logs `tokens`: that metric at each step."""


class RunMetrics(Message):
    series: dict[str, Series]
    means: dict[str, Series] = Field(default_factory=dict)
    """With `means=true`: the mean of each stretch of steps, at the stretch's middle."""


class MetricsPage(RunMetrics):
    """Every point of a range of steps."""

    next: str | None = None


class MetricName(Message):
    name: str
    points: int
    last_step: int


class LogLine(Message):
    id: int
    """Rises through a run's log. Pass the last one seen as `after` to follow it."""
    time: float
    attempt: int
    rank: int | None
    text: str


class Rank(Message):
    rank: int
    worker: str
    host: str
    pid: int | None
    state: RankState
    stage: int | None
    step: int | None
    phase: str | None
    waiting_share: float | None
    last_heartbeat: datetime | None
    last_progress: datetime | None


class Checkpoint(Message):
    step: int
    attempt: int
    path: str
    samples: int
    tokens: int
    size: int
    pinned: bool = False
    created_at: datetime


class RunReport(Report):
    """A report as the service keeps it."""

    id: str
    run_id: str
    attempt: int
    created_at: datetime


class MatchedRun(Message):
    id: str
    name: str
    owner: str
    state: RunState
    finished_at: datetime
    kept_because: str | None = None


class Deleted(Message):
    deleted: list[MatchedRun] = Field(default_factory=list)
    """In a dry run, those that would be."""
    kept: list[MatchedRun] = Field(default_factory=list)
    folders_left: list[str] = Field(default_factory=list)
    """Deleted runs' folders, which no lasting worker can remove."""


class Dump(Message):
    report_id: str
    """The report exists once the nodes have answered, usually within seconds."""


class RankStack(Message):
    """A rank's threads and children in the newest report that has them."""

    report_id: str
    created_at: datetime
    stacks: list[StackGroup]


class Worker(Message):
    id: str
    name: str
    host: str
    state: Literal["ready", "draining", "quarantined", "offline"]
    draining: bool = False
    """It has been drained, also where `state` tells of something graver."""
    reason: str | None = None
    slots: int
    free_slots: int
    gpus: list[str]
    runs: list[str]
    only_run: str | None = None
    version: str
    last_heartbeat: datetime


class Quarantine(Message):
    host: str
    reason: str
    created_at: datetime


class Stored(Message):
    """One version of a named run config or curriculum."""

    name: str
    version: int
    spec: dict[str, Any]
    owner: str
    created_at: datetime


class CurriculumPreview(Message):
    steps: list[int]
    lengths: list[int]
    unit: Literal["steps", "tokens"] = "steps"
    """What `steps` counts."""
    assumed_end: int | None = None
    """The length that it is drawn up to, where it leaves its `end` to the run."""


class Token(Message):
    id: str
    name: str
    role: Role
    team: str | None = None
    max_priority: int | None = None
    max_slots: int | None = None
    created_at: datetime
    token: str | None = None
    """The secret, given once, when the token is made."""
