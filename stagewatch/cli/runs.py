"""`stagewatch runs`, `status`, `logs` and `metrics`."""

import sys
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Annotated

import typer
from rich.console import RenderableType

from stagewatch.client import Client
from stagewatch.protocol.views import ON_SLOTS, LogLine, Rank, Run, RunMetrics
from stagewatch.report.wording import duration, printable

from . import display
from .options import AsJson, RunName, Tags, connect

SHOWN_RANKS = 16
SHOWN_EVENTS = 8


def runs(
    search: Annotated[str | None, typer.Argument(help="Part of a name, owner or id.")] = None,
    state: Annotated[list[str] | None, typer.Option(help="Only runs in this state.")] = None,
    tag: Tags = None,
    limit: Annotated[int, typer.Option(min=1, help="How many at most.")] = 50,
    as_json: AsJson = False,
) -> None:
    """List runs, newest first."""
    with connect() as client:
        matching = client.runs(search=search, states=state or (), tags=tag or ())
        found = list(islice(matching, limit))
        if next(matching, None):
            print(f"These are the newest {limit}; --limit shows more.", file=sys.stderr)
    if as_json:
        display.print_json(found)
    elif found:
        columns = ["ID", "NAME", "STATE", "STEP", "LOSS", "OWNER", "SUBMITTED"]
        display.terminal().print(display.table(columns, map(_run_row, found)))
    else:
        filtered = search or state or tag
        print("No runs match." if filtered else "No runs yet: try `stagewatch submit FILE`.")


def _run_row(run: Run) -> list[object]:
    loss = run.loss_name and f"{run.latest[run.loss_name]:.4g}"
    state, age = display.state(run.state), display.ago(run.created_at)
    return [run.id, run.name, state, display.steps(run), loss, run.owner, age]


def status(run: RunName, as_json: AsJson = False) -> None:
    """Show a run's state, progress, ranks and latest events."""
    with connect() as client:
        found = client.run(run)
        if as_json:
            display.print_json(found)
        else:
            display.terminal().print(*_status(client, found), sep="\n")


def _status(client: Client, run: Run) -> Iterator[RenderableType]:
    yield display.state_line(run)
    yield f"step {display.steps(run)}  attempt {run.attempt}  {display.figures(run)}"
    yield from display.labels(run)
    if spent := [f"{duration(seconds)} {use}" for use, seconds in run.goodput if seconds]:
        yield f"time: {', '.join(spent)}"
    if checkpoints := client.checkpoints(run):
        yield f"checkpoint: step {checkpoints[-1].step:,} in {printable(checkpoints[-1].path)}"
    if run.state in ON_SLOTS:
        yield from _ranks(client.ranks(run))
    yield ""
    events = [event for event in client.events(run) if event.kind != "checkpoint"]
    yield from map(display.event_line, events[-SHOWN_EVENTS:])


def _ranks(ranks: list[Rank]) -> Iterator[RenderableType]:
    """Of a large job, the ranks that are frozen or gone come first."""
    shown = sorted(ranks, key=lambda rank: rank.state not in ("frozen", "exited"))[:SHOWN_RANKS]
    if shown:
        columns = ["RANK", "STATE", "HOST", "PID", "STAGE", "STEP", "PHASE", "PROGRESS"]
        yield ""
        yield display.table(columns, map(_rank_row, shown))
    if len(ranks) > len(shown):
        yield f"and {len(ranks) - len(shown):,} more ranks"


def _rank_row(rank: Rank) -> list[object]:
    state, age = display.state(rank.state), display.ago(rank.last_progress)
    return [rank.rank, state, rank.host, rank.pid, rank.stage, rank.step, rank.phase, age]


def logs(
    run: RunName,
    rank: Annotated[int | None, typer.Option(min=0, help="Only this rank's lines.")] = None,
    search: Annotated[str | None, typer.Option(help="Only lines that hold this text.")] = None,
    tail: Annotated[int | None, typer.Option(min=1, help="Only the last N lines.")] = None,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Go on printing until the run ends.")
    ] = False,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print JSON; with --follow, an object a line.")
    ] = False,
) -> None:
    """Print a run's log, with each line's rank."""
    with connect() as client:
        found = client.run(run)
        lines: Iterable[LogLine] = client.logs(found, rank=rank, search=search, tail=tail)
        if follow:
            lines = _and_later(client, found, lines, rank, search or "")
        elif as_json:
            display.print_json(lines)
            return
        for line in lines:
            source = "launcher" if line.rank is None else f"rank {line.rank}"
            text = line.model_dump_json() if as_json else f"[{source}] {printable(line.text)}"
            print(text, flush=follow)


def _and_later(
    client: Client, run: Run, lines: Iterable[LogLine], rank: int | None, search: str
) -> Iterator[LogLine]:
    last = 0
    for line in lines:
        last = line.id
        yield line
    for update in client.stream(run, metrics=False, logs=True, after_log=last):
        if (
            isinstance(update, LogLine)
            and rank in (None, update.rank)
            and search.lower() in update.text.lower()
        ):
            yield update


def metrics(
    run: RunName,
    names: Annotated[list[str] | None, typer.Argument(help="Default: all.")] = None,
    as_json: AsJson = False,
) -> None:
    """Print every point of a run's metrics as CSV, a row for each step."""
    with connect() as client:
        _warn_of_unknown(client, run, names or [])
        if as_json:
            display.print_json(RunMetrics(series=client.metrics(run, *names or ())))
        else:
            client.export_metrics(run, sys.stdout, *names or ())


def _warn_of_unknown(client: Client, run: str, names: list[str]) -> None:
    """No error, since the run may log them yet."""
    known = client.metric_names(run) if names else []
    if unknown := [name for name in names if name not in known]:
        has = printable(", ".join(known)) or "none"
        print(f"warning: the run has no {', '.join(unknown)}; it has {has}", file=sys.stderr)
