"""`stagewatch up`."""

import os
import time
from contextlib import suppress
from typing import Annotated

import typer

from stagewatch.settings import DEFAULT_PORT, Settings

from .local import LocalCluster, local_cluster


def up(
    port: Annotated[
        int, typer.Option(min=0, max=65535, help="The server's port; 0 picks a free one.")
    ] = DEFAULT_PORT,
    slots: Annotated[
        int | None, typer.Option(min=1, help="The worker's slots. Default: one for each GPU.")
    ] = None,
) -> None:
    """Start a server and one worker. Ctrl-C saves the runs and stops both."""
    environment = {**os.environ, "STAGEWATCH_HOME": str(Settings().home)}
    with local_cluster(environment, port=port, slots=slots) as cluster:
        print(f"Stagewatch is up at {cluster.client.url}")
        print(f"Dashboard (this link logs you in once): {cluster.client.login_link()}")
        print("Submit a run with: stagewatch submit SPEC.yaml --follow", flush=True)
        serve_until_interrupted(cluster)


def serve_until_interrupted(cluster: LocalCluster) -> None:
    with suppress(KeyboardInterrupt):
        while True:
            cluster.check()
            time.sleep(0.5)
    print("Stopping. Runs in progress save first; Ctrl-C again does not wait.", flush=True)
