"""`stagewatch watch`."""

from pathlib import Path
from typing import Annotated

import typer

from stagewatch.imports import lasting_imports


def _seconds(text: str) -> float:
    from pydantic import TypeAdapter, ValidationError

    from stagewatch.config.fields import Seconds

    try:
        return TypeAdapter(Seconds).validate_python(text)
    except ValidationError:
        raise typer.BadParameter(f"{text} is no length of time; write 600, or 10m") from None


def _name(text: str) -> str:
    if not (0 < len(text) <= 200 and text.isprintable()):
        raise typer.BadParameter("a name has 1 to 200 printable characters")
    return text


def watch(
    command: Annotated[
        list[str], typer.Argument(help="The job, such as: -- torchrun --nproc-per-node 8 train.py")
    ],
    kill_after: Annotated[
        float | None,
        typer.Option(
            parser=_seconds,
            show_default="600, and --spare-working",
            metavar="SECONDS",
            help="How long a stall that is not a proven hang may hold the job up.",
        ),
    ] = None,
    spare_working: Annotated[
        bool,
        typer.Option(
            "--spare-working",
            help="Count --kill-after from when a rank last wrote, read or printed something new.",
        ),
    ] = False,
    report_only: Annotated[
        bool, typer.Option("--report-only", help="Report hangs, but never end the job.")
    ] = False,
    restarts: Annotated[
        int, typer.Option(min=0, help="Start the job again this often after a hang or a failure.")
    ] = 0,
    checkpoints: Annotated[
        str | None,
        typer.Option(
            metavar="GLOB",
            help="Where the job saves, such as 'out/checkpoint-*'. Each launch gets the newest "
            "whole match in STAGEWATCH_CHECKPOINT.",
        ),
    ] = None,
    server: Annotated[
        bool,
        typer.Option(
            "--server", help="Also show the job as a run on the server of STAGEWATCH_URL."
        ),
    ] = False,
    name: Annotated[
        str | None,
        typer.Option(
            parser=_name, metavar="TEXT", show_default="the script's", help="The run's name."
        ),
    ] = None,
    on_report: Annotated[
        str | None,
        typer.Option(
            metavar="CMD",
            help="A shell command to run for each new verdict. It gets the report's path last.",
        ),
    ] = None,
    report_dir: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR",
            show_default="$STAGEWATCH_HOME/reports",
            help="Where reports go. The nodes of one job must share it.",
        ),
    ] = None,
    include_locals: Annotated[
        bool,
        typer.Option("--locals", help="Put local variables, which may hold secrets, in reports."),
    ] = False,
) -> None:
    """Guard any PyTorch job. It needs no server.

    Exits with the job's status, or with 124 after ending a hung job.
    """
    if name and not server:
        raise typer.BadParameter("it names a run, so add --server", param_hint="--name")
    with lasting_imports():
        from stagewatch.config.spec import WatchdogSpec
        from stagewatch.settings import Settings

        from .attempts import Options, run_guarded
        from .report_folder import ReportFolder

    reports = ReportFolder(report_dir or Settings().make_home() / "reports", on_report)
    limits = WatchdogSpec(on_hang="report" if report_only else "restart", locals=include_locals)
    if kill_after is not None:
        given = {"kill_after": kill_after, "spare_working": spare_working}
        limits = limits.model_copy(update=given)
    options = Options(command, limits, restarts, checkpoints, server, name)
    raise typer.Exit(run_guarded(options, reports))
