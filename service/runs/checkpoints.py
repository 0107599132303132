"""Published checkpoints: which to resume from, and which to prune."""

from collections.abc import Sequence

import sqlalchemy as sa

from stagewatch.config.spec import CheckpointSpec, RunSpec
from stagewatch.protocol.job import Saved
from stagewatch.protocol.views import Checkpoint

from .. import events
from ..errors import NotFound
from ..store.database import Row, Tx, view_of
from ..store.tables import attempts, checkpoints, prunes, runs

PINNED_BEFORE_SPIKE = 2
"""The newest may already carry what caused the spike."""


def of_run(tx: Tx, run_id: str, *, damaged: bool = False) -> Sequence[Row]:
    """Oldest first."""
    query = checkpoints.select().where(checkpoints.c.run_id == run_id)
    query = query.where(checkpoints.c.damaged == damaged)
    return tx.all(query.order_by(checkpoints.c.step, checkpoints.c.id))


def at_step(tx: Tx, run_id: str, step: int | None) -> Row:
    """By default the newest."""
    saved = of_run(tx, run_id)
    if saved and not _has_trainer(tx, run_id):
        raise NotFound(
            f"run {run_id} saves by itself, so only its own code can use its checkpoints"
        )
    if matching := [row for row in saved if step in (None, row.step)]:
        return matching[-1]
    if not saved:
        raise NotFound(f"run {run_id} has no checkpoint")
    steps = ", ".join(str(row.step) for row in saved[-20:])
    raise NotFound(f"run {run_id} has no checkpoint at step {step}; it has them at {steps}")


def resume_point(tx: Tx, run: Row) -> tuple[list[str], bool]:
    """The folders to try, and whether to take the weights alone.

    With only damaged ones left the trainer fails on them: that is better than a start from step 0.
    """
    own = of_run(tx, run.id) or of_run(tx, run.id, damaged=True)
    if own and _has_trainer(tx, run.id):
        return [row.path for row in reversed(own)], False
    if run.init_path:
        return [run.init_path], run.spec["trainer"]["checkpoint"]["init"]["weights_only"]
    return [run.script_state] if run.script_state else [], False


def furthest_step(tx: Tx, run_id: str) -> int:
    return max((row.step for row in of_run(tx, run_id)), default=0)


def is_recorded(tx: Tx, run_id: str, path: str) -> bool:
    return tx.one(checkpoints.select().filter_by(run_id=run_id, path=path)) is not None


def forget(tx: Tx, run_id: str, paths: Sequence[str]) -> None:
    gone = checkpoints.c.path.in_(paths)
    tx.execute(checkpoints.delete().where(checkpoints.c.run_id == run_id, gone))


def publish(tx: Tx, run_id: str, attempt: int, worker_id: str, saved: Saved) -> None:
    run = tx.get(runs, run_id)
    if is_recorded(tx, run_id, saved.path):
        return
    tx.insert(
        checkpoints,
        run_id=run.id,
        attempt=attempt,
        created_at=tx.now,
        **saved.model_dump(exclude={"type"}),
    )
    tx.update(runs, run.id, failures=0, home_worker=worker_id)
    message = f"saved step {saved.step}"
    events.record(tx, run.id, "checkpoint", message, step=saved.step, data={"path": saved.path})
    # A save runs in the background, and may finish after a spike that it precedes.
    if run.spike_step is not None and saved.step < run.spike_step:
        pin_before(tx, run.id, run.spike_step)
    if trainer := RunSpec.model_validate(run.spec).trainer:
        _prune(tx, run.id, trainer.checkpoint, worker_id)


def mark_damaged(tx: Tx, run_id: str, which: sa.ColumnElement[bool]) -> None:
    """They stay on disk, for a person to look at."""
    tx.execute(checkpoints.update().where(checkpoints.c.run_id == run_id, which), {"damaged": True})


def pin_before(tx: Tx, run_id: str, step: int) -> list[int]:
    """Returns the steps of the checkpoints that this pins."""
    if not _has_trainer(tx, run_id):
        return []
    chosen = [row for row in of_run(tx, run_id) if row.step < step][-PINNED_BEFORE_SPIKE:]
    for row in chosen:
        tx.update(checkpoints, row.id, pinned=True)
    return [row.step for row in chosen]


def set_pin(tx: Tx, run_id: str, step: int, pinned: bool, actor: str) -> Checkpoint:
    row = at_step(tx, run_id, step)
    tx.update(checkpoints, row.id, pinned=pinned)
    message = f"{'pinned' if pinned else 'unpinned'} the checkpoint of step {step}"
    events.record(tx, run_id, "pin", message, actor=actor, step=step)
    return view_of(Checkpoint, tx.get(checkpoints, row.id))


def dependants(tx: Tx, run_id: str) -> Sequence[Row]:
    """The `id`, `state` and `init_path` of runs that would load this run's checkpoint to go on."""
    paths = sa.select(checkpoints.c.path).where(checkpoints.c.run_id == run_id)
    has_own = sa.exists().where(checkpoints.c.run_id == runs.c.id)
    return tx.all(
        sa.select(*runs.c["id", "state", "init_path"]).where(
            runs.c.init_path.in_(paths), runs.c.state != "succeeded", ~has_own
        )
    )


def order_pruning(tx: Tx, worker_id: str, path: str) -> None:
    tx.insert(prunes, worker_id=worker_id, path=path)


def _has_trainer(tx: Tx, run_id: str) -> bool:
    return bool(tx.get(runs, run_id).spec.get("trainer"))


def _prune(tx: Tx, run_id: str, rules: CheckpointSpec, worker_id: str) -> None:
    in_use = {run.init_path for run in dependants(tx, run_id)}
    loading = sa.select(attempts.c.resume_from).filter_by(
        run_id=run_id, ended_at=None, first_step=None
    )
    in_use.update(paths[0] for paths in tx.column(loading) if paths)
    for row in of_run(tx, run_id)[: -rules.keep]:
        milestone = rules.keep_every and row.step % rules.keep_every == 0
        if not (row.pinned or milestone or row.path in in_use):
            tx.execute(checkpoints.delete().where(checkpoints.c.id == row.id))
            order_pruning(tx, worker_id, row.path)
