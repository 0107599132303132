"""`stagewatch slurm`, and the two commands that its jobs run."""

import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from stagewatch.client import Client
from stagewatch.config.load import parse_overrides
from stagewatch.errors import StagewatchError
from stagewatch.logs import log_to_stderr
from stagewatch.protocol.views import RESTING_STATES, Run
from stagewatch.slurm import controller
from stagewatch.slurm.batch import Batch
from stagewatch.slurm.request import JobRequest
from stagewatch.slurm.submission import submit_job, submit_sweeper

from .options import AsJson, Changes, Follow, Upload, connect
from .submit import announce


def slurm(
    spec: Annotated[str, typer.Argument(help="A run spec's file; with --resume, a run.")],
    extra: Annotated[
        list[str] | None, typer.Argument(metavar="[-- SBATCH_OPTION...]", help="Passed on.")
    ] = None,
    nodes: Annotated[
        int | None, typer.Option("--nodes", "-N", min=1, help="Default: as few as fit.")
    ] = None,
    partition: Annotated[str | None, typer.Option("--partition", "-p")] = None,
    account: Annotated[str | None, typer.Option("--account", "-A")] = None,
    time: Annotated[str | None, typer.Option("--time", "-t", help="Of each requeue.")] = None,
    exclude: Annotated[str, typer.Option("--exclude", "-x", help="Nodes to avoid.")] = "",
    save_seconds: Annotated[
        int, typer.Option(min=1, help="How long before the time limit the run starts to save.")
    ] = JobRequest.save_seconds,
    resume: Annotated[
        bool, typer.Option("--resume", help="Continue a run of an earlier job in a new one.")
    ] = False,
    changes: Changes = None,
    upload: Upload = True,
    follow: Follow = False,
    as_json: AsJson = False,
) -> None:
    """Submit a run as a Slurm job, which saves and requeues itself until the run ends."""
    request = JobRequest(nodes, partition, account, time, exclude, save_seconds)
    request = request.with_sbatch(extra or (), os.environ)
    overrides = parse_overrides(changes or [])
    with connect() as client:
        if resume:
            run = client.resume(_without_a_job(client.run(spec)), overrides)
        else:
            run = client.submit(Path(spec), overrides, upload=upload, dedicated=True)
        try:
            job_id = submit_job(client, run, request)
        except BaseException:
            client.cancel(run)
            raise
        print(f"Submitted Slurm job {job_id}", file=sys.stderr if as_json else sys.stdout)
        try:
            submit_sweeper(client, run, request, job_id)
        except controller.SlurmError as error:
            warning = f"if the job is cancelled before it starts, the run stays queued ({error})"
            print(f"warning: {warning}", file=sys.stderr)
        announce(client, run, follow=follow, as_json=as_json)


def _without_a_job(run: Run) -> Run:
    if not run.dedicated:
        raise StagewatchError(f"{run.id} was not submitted to Slurm; use `stagewatch resume`")
    if jobs := controller.live_jobs(run.id):
        raise StagewatchError(f"{run.id} still has Slurm job {jobs[0]}")
    return run


def slurm_job(
    run_id: str,
    slots: Annotated[int, typer.Option()],
    save_seconds: Annotated[int, typer.Option()],
    exclude: str = "",
) -> None:
    """The batch step of a run's job."""
    log_to_stderr("batch")
    with Client(retry_for=5) as client:
        raise typer.Exit(Batch(client, run_id, slots, save_seconds, exclude).run())


def slurm_ended(run_id: str) -> None:
    """Cancel a run that has lost its job."""
    with Client() as client:
        if not controller.live_jobs(run_id) and client.run(run_id).state not in RESTING_STATES:
            client.cancel(run_id)
