"""Puts the probe where a job's Python finds it."""

import os
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path

import stagewatch

from .. import probe
from ..probe import layout
from .ptrace import yama_scope

SCRIPT_MODULES = ("__init__.py", "version.py", "script.py", "stopping.py")
IN_MEMORY = Path("/dev/shm")
"""Never a network file system, and not full when the disk is."""


def make_job_folder(prefix: str, needed: int) -> Path:
    """In memory, if that has room for so many bytes."""
    has_room = os.access(IN_MEMORY, os.W_OK) and shutil.disk_usage(IN_MEMORY).free > needed
    return Path(tempfile.mkdtemp(prefix=prefix, dir=IN_MEMORY if has_room else None))


def install_probe(watch_folder: Path) -> tuple[Path, Path]:
    """Gives the folders of the probe's code and of the ranks' files.

    A copy shows the job nothing else of this environment, and outlasts an upgrade of it.
    """
    path, files = watch_folder.absolute() / "path", watch_folder.absolute() / "ranks"
    files.mkdir(mode=0o700, parents=True, exist_ok=True)
    package = path / layout.PACKAGE
    stand_in = package / layout.STAND_IN / "stagewatch"
    stand_in.mkdir(parents=True, exist_ok=True)
    for module in Path(probe.__file__).parent.glob("*.py"):
        shutil.copyfile(module, (path if module.stem == "sitecustomize" else package) / module.name)
    for name in SCRIPT_MODULES:
        shutil.copyfile(Path(stagewatch.__file__).with_name(name), stand_in / name)
    return path, files


def probe_environment(base: Mapping[str, str], path: Path, files: Path) -> dict[str, str]:
    environment = {name: value for name, value in base.items() if name != layout.OWNER_VARIABLE}
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(path), base.get("PYTHONPATH")]))
    environment[layout.FOLDER_VARIABLE] = str(files)
    # Only Flight Recorder tells which NCCL calls are complete, and torch 2.10 leaves it off.
    if "TORCH_NCCL_TRACE_BUFFER_SIZE" not in environment:  # Its older name.
        environment.setdefault("TORCH_FR_BUFFER_SIZE", "2000")  # Torch 2.13's default.
    if yama_scope() == 1:
        environment[layout.TRACER_VARIABLE] = str(os.getpid())
    return environment
