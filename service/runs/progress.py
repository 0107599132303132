"""What a live attempt's metrics mean for its run: its step, its pace and its loss spikes."""

import math
from collections.abc import Container, Mapping
from itertools import islice

import sqlalchemy as sa

from stagewatch.loss_names import loss_name
from stagewatch.protocol.job import Started
from stagewatch.protocol.worker import STEPS_WENT_BACK

from .. import events
from ..store import metrics
from ..store.database import Row, Tx
from ..store.reduction import Points
from ..store.tables import attempts, runs
from ..store.tables import checkpoints as checkpoint_table
from ..store.tables import events as event_table
from . import checkpoints, goodput, periods, spikes
from .state import FAILURES

PACE_STEPS = 20
"""Roughly how many of the latest steps the pace is averaged over."""
MAX_SPIKES_AT_ONCE = 10

_PROGRESS = (
    sa.select(
        *runs.c["id", "step", "step_time", "step_seconds", "latest", "recent_losses", "spike_step"],
        attempts.c.number.label("attempt"),
        attempts.c.first_step,
    )
    .join(attempts)
    .where(attempts.c.id == sa.bindparam("attempt"))
)

# Steps that have gone back before do not say where a script resumes, so its curves just go on.
_SHIFT = sa.select(sa.func.max(attempts.c.last_step) + 1).where(
    attempts.c.run_id == sa.bindparam("run"),
    attempts.c.number < sa.bindparam("number"),
    sa.exists().where(
        event_table.c.run_id == sa.bindparam("run"),
        event_table.c.kind == STEPS_WENT_BACK,
        event_table.c.attempt < sa.bindparam("number"),
    ),
)


def begin(tx: Tx, attempt: Row, started: Started) -> None:
    """The trainer continues after a step, and replaces whatever came later."""
    run = tx.get(runs, attempt.run_id)
    metrics.truncate(tx, run.id, started.step)
    periods.record(tx, run.id, started.periods)
    # It passed over these, so it could not load them.
    offered = checkpoint_table.c.path.in_(attempt.resume_from)
    checkpoints.mark_damaged(tx, run.id, offered & (checkpoint_table.c.step > started.step))
    _continue_after(tx, run, attempt.id, started.step)
    latest = {}
    for name, series in metrics.of_run(tx, run.id).items():
        if series.last_step is not None:
            latest[name] = float(metrics.read_exact(tx, series.id, series.last_step, 1)["value"][0])
    tx.update(runs, run.id, total_steps=started.total_steps, latest=latest)
    if started.from_snapshot:
        message = f"attempt {attempt.number} continues from step {started.step}, from a snapshot"
        events.record(tx, run.id, "resumed", message)
    elif attempt.resume_from:
        loaded = "the weights of a checkpoint" if attempt.weights_only else f"step {started.step}"
        events.record(tx, run.id, "resumed", f"attempt {attempt.number} continues from {loaded}")


def add_points(tx: Tx, attempt_id: str, new: Mapping[str, Points], aside: Container[str]) -> None:
    """The steps of the series in `aside` do not say how far the run has got."""
    run = tx.execute(_PROGRESS, {"attempt": attempt_id}).one()
    if shift := run.attempt > 1 and tx.scalar(_SHIFT, run=run.id, number=run.attempt):
        for points in new.values():
            points["step"] += shift
    refused = metrics.append(tx, run.id, run.attempt, new)
    if refused:
        limits = f"{metrics.MAX_SERIES} series, with names of {metrics.MAX_NAME_LENGTH} characters"
        warn_of_dropped(tx, run.id, f"{refused[0][:60]!r}: a run may have {limits}")
    kept = {name: points for name, points in new.items() if name not in refused}
    if not kept:
        return
    counting = (points for name, points in kept.items() if name not in aside)
    leading = max(counting, key=lambda points: (points["step"][-1], len(points)), default=None)
    if leading is not None and run.first_step is None:  # A script does not say where it resumes.
        resumed = max(int(leading["step"][0]) - 1, 0)
        if not shift:
            _forgive_if_further(tx, run.id, resumed)
        _continue_after(tx, run, attempt_id, resumed)
        run = tx.execute(_PROGRESS, {"attempt": attempt_id}).one()
    latest = run.latest | {name: float(points["value"][-1]) for name, points in kept.items()}
    loss = loss_name(latest)
    recent = run.recent_losses if loss in run.latest else []
    losses = kept[loss]["value"][-spikes.WINDOW :].tolist() if loss in kept else []
    changes = {} if leading is None else _advance(run, leading)
    tx.update(
        runs, run.id, latest=latest, recent_losses=(recent + losses)[-spikes.WINDOW :], **changes
    )
    if leading is not None:
        tx.update(attempts, attempt_id, last_step=max(run.step, int(leading["step"][-1])))
    if loss and losses:
        _watch_loss(tx, run, recent, kept[loss])


def warn_of_dropped(tx: Tx, run_id: str, why: str) -> None:
    """Once for each run."""
    if not tx.one(event_table.select().filter_by(run_id=run_id, kind="metrics_dropped").limit(1)):
        events.record(tx, run_id, "metrics_dropped", f"dropped the metric {why}", level="warning")


def _forgive_if_further(tx: Tx, run_id: str, resumed: int) -> None:
    """A script that resumes later than ever has saved since it last began to log."""
    earlier = attempts.select().where(attempts.c.run_id == run_id).order_by(attempts.c.number)
    ended = tx.all(earlier.where(attempts.c.ended_at.is_not(None)))
    logged = [attempt for attempt in ended if attempt.first_step is not None]
    if logged and resumed > max(attempt.first_step for attempt in logged):
        since = sum(a.result in FAILURES for a in ended if a.number >= logged[-1].number)
        tx.update(runs, run_id, failures=min(since, tx.get(runs, run_id).failures))


def _continue_after(tx: Tx, run: Row, attempt_id: str, step: int) -> None:
    goodput.was_not_training(tx, run.id, (run.step - step) * (run.step_seconds or 0), "redone")
    tx.update(runs, run.id, step=step, recent_losses=[])
    tx.update(attempts, attempt_id, first_step=step)


def _advance(run: Row, points: Points) -> dict[str, float]:
    """The run's new `step`, `step_time` and `step_seconds`."""
    step, time = int(points["step"][-1]), float(points["time"][-1])
    if step <= run.step:
        return {}
    since_step, since_time = run.step, run.step_time
    if since_time is None:
        since_step, since_time = int(points["step"][0]), float(points["time"][0])
    changes = {"step": step, "step_time": time}
    if step > since_step and time > since_time:
        pace = (time - since_time) / (step - since_step)
        weight = min(1, (step - since_step) / min(PACE_STEPS, step))
        changes["step_seconds"] = weight * pace + (1 - weight) * (run.step_seconds or pace)
    return changes


def _watch_loss(tx: Tx, run: Row, recent: list[float], losses: Points) -> None:
    found = spikes.find_spikes(recent, losses, run.spike_step)
    for spike in islice(found, MAX_SPIKES_AT_ONCE):
        pinned = checkpoints.pin_before(tx, run.id, spike.step)
        message = f"the loss jumped from about {spike.usual:.4g} to {spike.loss:.4g}"
        message += f" at step {spike.step}"
        if pinned:
            message += (
                f"; to go back: stagewatch rollback {run.id} --step {pinned[-1]}"
                f" --skip {pinned[-1] + 1}-{spike.step}"
            )
        loss = spike.loss if math.isfinite(spike.loss) else str(spike.loss)
        data = {"loss": loss, "usual": spike.usual, "pinned": pinned}
        events.record(
            tx, run.id, "loss_spike", message, level="warning", step=spike.step, data=data
        )
        tx.update(runs, run.id, spike_step=spike.step)
