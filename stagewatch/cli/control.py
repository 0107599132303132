"""`stagewatch pause`, `resume`, `cancel`, `clone` and `rollback`."""

import re
import sys
from typing import Annotated, Literal

import typer

from stagewatch.config.load import parse_overrides
from stagewatch.errors import StagewatchError
from stagewatch.protocol.views import RESTING_STATES, Run
from stagewatch.slurm.controller import SlurmError, cancel_pending

from . import display
from .follow import follow_to_exit
from .options import AsJson, Changes, Follow, RunName, connect
from .submit import announce

Wait = Annotated[bool, typer.Option("--wait", help="Return once its slots are free.")]


def pause(run: RunName, wait: Wait = False, as_json: AsJson = False) -> None:
    """Save a run and free its slots."""
    with connect() as client:
        found = client.pause(run)
        if wait:
            found = client.wait(found, [*RESTING_STATES, "running", "stalled"])
            if found.state not in RESTING_STATES:
                raise StagewatchError(found.reason or f"run {found.id} could not save, and goes on")
        _show(found, as_json)


def cancel(run: RunName, wait: Wait = False, as_json: AsJson = False) -> None:
    """End a run and all of its processes. Its checkpoints stay."""
    with connect() as client:
        stopping = client.cancel(run)
        _cancel_job(stopping)
        _show(client.wait(stopping) if wait else stopping, as_json)


def label(
    run: RunName,
    tag: Annotated[list[str] | None, typer.Option(help="Add this tag; may repeat.")] = None,
    untag: Annotated[list[str] | None, typer.Option(help="Remove this tag; may repeat.")] = None,
    notes: Annotated[str | None, typer.Option(help="Replace its notes.")] = None,
    as_json: AsJson = False,
) -> None:
    """Change a run's tags or notes."""
    with connect() as client:
        found = client.run(run)
        tags = [one for one in (*found.tags, *(tag or ())) if one not in (untag or ())]
        found = client.label(found, tags=tags if tag or untag else None, notes=notes)
    if as_json:
        display.print_json(found)
    else:
        display.terminal().print(display.state_line(found), *display.labels(found), sep="\n")


def _cancel_job(run: Run) -> None:
    """Slurm's refusal is no failure: the run is cancelled, and this may be another machine."""
    try:
        if run.dedicated:
            cancel_pending(run.id)
    except SlurmError as error:
        print(f"warning: a pending job will end only when it starts ({error})", file=sys.stderr)


def resume(
    run: RunName, changes: Changes = None, follow: Follow = False, as_json: AsJson = False
) -> None:
    """Continue a paused, failed or cancelled run from its last checkpoint.

    To change the layout: --set trainer.parallel.pipeline=2
    """
    with connect() as client:
        queued = client.resume(run, parse_overrides(changes or []))
        _point_to_slurm(queued)
        if follow:
            follow_to_exit(client, queued, as_json)
        _show(queued, as_json)


def clone(
    run: RunName,
    step: Annotated[
        int | None, typer.Option(min=1, help="The checkpoint to start from. Default: the newest.")
    ] = None,
    fresh: Annotated[
        bool, typer.Option("--fresh", help="Start as the other run did, not from its checkpoint.")
    ] = False,
    weights_only: Annotated[
        bool, typer.Option("--weights-only", help="Begin with new counters and a new optimizer.")
    ] = False,
    changes: Changes = None,
    follow: Follow = False,
    as_json: AsJson = False,
) -> None:
    """Start a new run from a checkpoint of another, with changed settings."""
    if fresh and (step or weights_only):
        raise StagewatchError("--fresh uses no checkpoint: leave out --step and --weights-only")
    start: int | Literal["latest"] | None = None if fresh else step or "latest"
    with connect() as client:
        overrides = parse_overrides(changes or [])
        new = client.clone(run, overrides, step=start, weights_only=weights_only)
        _point_to_slurm(new)
        announce(client, new, follow=follow, as_json=as_json)


def rollback(
    run: RunName,
    step: Annotated[int, typer.Option(min=1, help="The checkpoint to start from.")],
    skip: Annotated[
        list[str] | None,
        typer.Option(metavar="STEPS", help="Steps whose data is left out, as in 410,420-450."),
    ] = None,
    cancel_old: Annotated[bool, typer.Option("--cancel", help="Cancel the old run.")] = False,
    changes: Changes = None,
    follow: Follow = False,
    as_json: AsJson = False,
) -> None:
    """Start a new run from a checkpoint, without the data of some later steps."""
    ranges = [_step_range(part) for text in skip or [] for part in text.split(",")]
    with connect() as client:
        old = client.run(run)
        new = client.rollback(old, step, ranges, parse_overrides(changes or []), cancel=cancel_old)
        if cancel_old:
            _cancel_job(old)
        _point_to_slurm(new)
        announce(client, new, follow=follow, as_json=as_json)


def _step_range(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"(\d+)(?:-(\d+))?", text.strip())):
        raise StagewatchError(f"--skip takes steps and ranges, as in 410,420-450; not {text!r}")
    return int(match[1]), int(match[2] or match[1])


def _point_to_slurm(run: Run) -> None:
    if run.dedicated and run.state == "queued":
        command = f"stagewatch slurm --resume {run.id}"
        print(f"It waits for workers of its own: `{command}` gives it a job.", file=sys.stderr)


def _show(run: Run, as_json: bool) -> None:
    if as_json:
        display.print_json(run)
    else:
        display.terminal().print(display.state_line(run), soft_wrap=True)
