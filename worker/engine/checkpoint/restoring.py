"""Loading the newest checkpoint that every rank finds whole."""

from collections.abc import Callable, Sequence
from pathlib import Path

from stagewatch.config.continuation import continuation
from stagewatch.errors import StagewatchError
from stagewatch.protocol.job import TrainerJob

from ...probe.marks import progress
from ..records import Records
from ..topology import Topology
from .manifest import DamagedCheckpointError, Manifest, read_manifest, verify
from .pieces import Piece
from .reading import read_pieces


def restore(
    job: TrainerJob, pieces: Sequence[Piece], topology: Topology, records: Records
) -> Manifest:
    """Fill the pieces from the job's first usable checkpoint. It is an error if there is none."""
    damaged: dict[Path, DamagedCheckpointError] = {}
    for folder in map(Path, job.resume_from):
        try:
            manifest = _load(folder, job, pieces, topology)
        except DamagedCheckpointError as error:
            damaged[folder] = error
            continue
        for path, reason in damaged.items():
            message = (
                f"the checkpoint {path} is damaged: {reason}; "
                f"using the one of step {manifest.step} instead"
            )
            records.warn("checkpoint_damaged", message, path=str(path))
        return manifest
    reasons = "; ".join(f"{path}: {reason}" for path, reason in damaged.items())
    raise StagewatchError(
        f"no checkpoint can be loaded ({reasons}). Check that checkpoint.dir is a folder that "
        "this worker sees, or restore it from a backup"
    )


def _load(folder: Path, job: TrainerJob, pieces: Sequence[Piece], topology: Topology) -> Manifest:
    _require_same_view(folder, topology)
    _on_all_ranks(lambda: _verify_share(folder, topology), topology)
    manifest = read_manifest(folder)
    continuation(manifest.trainer, job.trainer, weights_only=job.weights_only)  # Refuses a misfit.
    _on_all_ranks(lambda: read_pieces(folder, manifest, pieces), topology)
    return manifest


def _on_all_ranks(work: Callable[[], None], topology: Topology) -> None:
    """Damage that one rank finds is raised on all, so that they move on together."""
    problem = None
    try:
        work()
    except DamagedCheckpointError as error:
        problem = str(error)
    if found := next(filter(None, topology.gather(problem)), None):
        raise DamagedCheckpointError(found)


def _require_same_view(folder: Path, topology: Topology) -> None:
    """A folder that only some machines see is not damaged, and must not be passed over."""
    sees = topology.gather(folder.is_dir())
    if any(sees) and not all(sees):
        raise StagewatchError(
            f"rank {sees.index(False)} cannot see the checkpoint {folder}, though rank "
            f"{sees.index(True)} can; put checkpoint.dir on a file system that all workers share"
        )


def _verify_share(folder: Path, topology: Topology) -> None:
    manifest = read_manifest(folder)
    files = [*manifest.files, *manifest.tokenizer]
    for file in files[topology.rank :: topology.checkpoints.size()]:
        verify(folder, file)
        progress()
