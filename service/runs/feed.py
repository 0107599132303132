"""What is new in a run since a follower last looked."""

from dataclasses import dataclass, field

import sqlalchemy as sa
from pydantic import BaseModel

from stagewatch.protocol.views import RESTING_STATES, RunMetrics

from .. import events
from ..store import logs, metrics
from ..store.database import Row, Tx
from ..store.tables import attempts
from . import curves, lookup

BATCH = 1000


@dataclass
class Feed:
    run_id: str
    with_metrics: bool
    with_logs: bool
    event: int
    line: int
    step: int
    attempt: int | None = None
    """The last whose points have been sent."""
    behind: bool = False
    """More is waiting than one poll gives."""
    _steps: dict[str, int] = field(default_factory=dict)
    _shown: object = None

    @property
    def position(self) -> str:
        return f"{self.event}:{self.line}:{self.step}:{self.attempt or 0}"

    def seek(self, position: str) -> None:
        self.event, self.line, self.step, self.attempt = map(int, position.split(":"))

    def poll(self, tx: Tx) -> list[tuple[str, BaseModel, str]]:
        """Each update's kind and content, and the position after it."""
        run = lookup.find(tx, self.run_id)
        updates: list[tuple[str, BaseModel, str]] = []
        view = lookup.view(run, tx.now)
        if (shown := view.model_dump_json(exclude={"goodput"})) != self._shown:
            self._shown = shown
            updates.append(("run", view, self.position))
        if self.with_metrics and (points := self._new_points(tx, run)).series:
            updates.append(("metrics", points, self.position))
        query = logs.LogQuery(after=self.line)
        lines = logs.read(tx, run.id, query, BATCH) if self.with_logs else []
        for line in lines:
            self.line = line.id
            updates.append(("log", line, self.position))
        happened = events.read(tx, run.id, self.event, BATCH)
        for event in happened:
            self.event = event.id
            updates.append(("event", event, self.position))
        self.behind = BATCH in (len(lines), len(happened))
        if not self.behind and run.state in RESTING_STATES:
            updates.append(("end", view, self.position))
        return updates

    def _new_points(self, tx: Tx, run: Row) -> RunMetrics:
        self._rewind_to_restarts(tx)
        series = {}
        for name, row in metrics.of_run(tx, run.id).items():
            sent = self._steps.setdefault(name, self.step)
            if row.last_step is not None and row.last_step > sent:
                series[name] = curves.view(metrics.read(tx, row.id, sent + 1, row.last_step, BATCH))
                self._steps[name] = row.last_step
        # One short of the newest step, whose other metrics may still be on their way.
        self.step = max(self.step, run.step - 1)
        return RunMetrics(series=series)

    def _rewind_to_restarts(self, tx: Tx) -> None:
        begun = tx.all(
            sa.select(attempts.c.number, attempts.c.first_step)
            .where(attempts.c.run_id == self.run_id, attempts.c.first_step.is_not(None))
            .where(attempts.c.number > (self.attempt or 0))
        )
        if begun and self.attempt is not None:
            back = min(attempt.first_step for attempt in begun)
            self.step = min(self.step, back)
            self._steps = {name: min(step, back) for name, step in self._steps.items()}
        self.attempt = max((attempt.number for attempt in begun), default=self.attempt or 0)
