"""What must hold on this node before a launch. A StagewatchError here fails the run."""

import importlib.util
import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from stagewatch.addresses import is_loopback
from stagewatch.errors import StagewatchError
from stagewatch.protocol.job import Notice
from stagewatch.protocol.worker import Lease

from .code import unpack
from .node import Node
from .run_folder import SHARE_IT, RunFolder

VISIBLE_WITHIN = 5
"""Seconds that a network file system gets to show what another node has just made."""


def prepare(lease: Lease, node: Node, fetch_code: Callable[[str], bytes]) -> list[Notice]:
    """Check that the run can go on from where it was, make its folders, and give warnings."""
    if lease.spec.trainer:
        _check_trainer_is_installed(node)
    if lease.resume_from and not _appears(*map(Path, lease.resume_from)):
        raise StagewatchError(
            f"worker {node.name} cannot see the checkpoint folder {lease.resume_from[0]}, and the "
            f"run will not start again from step 0; restore the folder, or {SHARE_IT}"
        )
    folder = RunFolder(Path(lease.run_dir))
    notices = _check_other_node(lease, node, folder) if lease.node_rank else []
    try:
        _make_folders(lease, folder, fetch_code)
    except OSError as error:
        raise StagewatchError(
            f"worker {node.name} cannot write to the checkpoint folder {folder.path} "
            f"({error.strerror}); {SHARE_IT}, where it may write and has room"
        ) from error
    return notices


def _check_trainer_is_installed(node: Node) -> None:
    if missing := [name for name in ("torch", "deepspeed") if not importlib.util.find_spec(name)]:
        raise StagewatchError(
            f"worker {node.name} cannot train without {' and '.join(missing)}; "
            "install stagewatch[train] there"
        )


def _check_other_node(lease: Lease, node: Node, folder: RunFolder) -> list[Notice]:
    notices = []
    if is_loopback(lease.master_address) and not is_loopback(node.address):
        message = (
            f"The run's first worker gave the address {lease.master_address}, which {node.name} "
            "reaches only if they share a host. If they do not, start that worker with --address."
        )
        notices.append(Notice(kind="loopback_address", message=message))
    if not _appears(folder.mark_of(lease.attempt)):
        message = (
            f"worker {node.name} cannot see the checkpoint folder {folder.path} that the run's "
            f"first worker made; {SHARE_IT}"
        )
        if lease.spec.trainer:
            raise StagewatchError(message)
        # A script may well keep its checkpoints elsewhere.
        notices.append(Notice(kind="checkpoint_folder_not_shared", message=message))
    return notices


def _make_folders(lease: Lease, folder: RunFolder, fetch_code: Callable[[str], bytes]) -> None:
    folder.mark(lease.attempt)
    if lease.node_rank == 0:
        folder.discard_unfinished_saves(before=lease.attempt)
    script = lease.spec.script
    (folder.script if script else folder.attempt(lease.attempt)).mkdir(exist_ok=True)
    if script and script.code and not folder.code(script.code).is_dir():
        unpack(fetch_code(script.code), script.code, folder.code(script.code))


def _appears(*paths: Path) -> bool:
    """Whether any of the paths is there, or comes soon."""
    deadline = time.monotonic() + VISIBLE_WITHIN
    while not any(map(os.path.exists, paths)):
        if time.monotonic() > deadline:
            return False
        time.sleep(0.25)
        # NFS remembers that a name was absent until the folder that holds it is opened again.
        for parent in reversed(paths[0].parents):
            with suppress(OSError):
                os.scandir(parent).close()
    return True
