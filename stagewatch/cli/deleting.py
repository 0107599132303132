"""`stagewatch delete`."""

import sys
from typing import Annotated

import typer

from stagewatch.client import Client
from stagewatch.config.quantities import duration
from stagewatch.errors import StagewatchError
from stagewatch.protocol.views import Deleted
from stagewatch.report.wording import counted, printable

from . import display
from .options import AsJson, RunNames, connect

QUESTION = "Delete {} with metrics, logs, reports and checkpoints?"


def delete(
    runs: RunNames = None,
    older_than: Annotated[
        str | None, typer.Option(metavar="DAYS", help="All that finished this long ago, as in 90d.")
    ] = None,
    state: Annotated[
        list[str] | None, typer.Option(help="All that are succeeded, failed or cancelled.")
    ] = None,
    search: Annotated[
        str | None, typer.Option(help="All with this in their name, owner or id.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only show what would go.")] = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")] = False,
    as_json: AsJson = False,
) -> None:
    """Delete finished runs with their metrics, logs, reports and checkpoints.

    Name the runs, or choose them with filters. Filters spare a run that another needs, or that
    has a pinned checkpoint.
    """
    if bool(runs) == bool(older_than or state or search):
        raise StagewatchError("give either runs, or filters: --older-than, --state or --search")
    with connect() as client:
        if runs:
            _delete_named(client, runs, dry_run, yes, as_json)
            return
        days = None if older_than is None else _days(older_than)
        result = client.delete_runs(
            older_than_days=days, states=state or (), search=search or "", dry_run=True
        )
        if result.deleted and not dry_run:
            if not yes:
                _list(result, stderr=True)
                question = QUESTION.format(counted(len(result.deleted), "run"))
                typer.confirm(question, abort=True, err=True)
            spared, result = result.kept, client.delete_runs(ids=[r.id for r in result.deleted])
            result.kept += spared
    if as_json:
        display.print_json(result)
        return
    if dry_run:
        _list(result)
    print(f"{'Would delete' if dry_run else 'Deleted'} {counted(len(result.deleted), 'run')}.")
    for run in result.kept:
        print(f"Kept {printable(run.name)} ({run.id}): {run.kept_because}.")
    for folder in result.folders_left:
        print(f"No worker is there to delete {printable(folder)}; remove it by hand.")


def _delete_named(
    client: Client, names: list[str], dry_run: bool, yes: bool, as_json: bool
) -> None:
    found = {run.id: run for run in map(client.run if dry_run else client.controlled, names)}
    forks_first = sorted(found.values(), key=lambda run: run.created_at, reverse=True)
    if dry_run or not yes:
        display.terminal(stderr=as_json).print(*map(display.state_line, forks_first), sep="\n")
    if not (dry_run or yes):
        typer.confirm(QUESTION.format("them" if len(found) > 1 else "it"), abort=True, err=as_json)
    for run in () if dry_run else forks_first:
        client.delete(run)
        print(f"Deleted {run.id}.", file=sys.stderr if as_json else sys.stdout)
    if as_json:
        display.print_json(forks_first)


def _days(text: str) -> float:
    try:
        if not text.strip().lower().endswith("m"):  # Minutes, where someone may mean months.
            return duration(text, 24 * 3600)
    except ValueError:
        pass
    raise StagewatchError(f"--older-than is {text!r}, but must be a time such as 90d, 12h or 30min")


def _list(result: Deleted, stderr: bool = False) -> None:
    rows = [
        [run.id, run.name, display.state(run.state), run.owner, display.ago(run.finished_at)]
        for run in result.deleted
    ]
    if rows:
        table = display.table(["ID", "NAME", "STATE", "OWNER", "FINISHED"], rows)
        display.terminal(stderr=stderr).print(table)
