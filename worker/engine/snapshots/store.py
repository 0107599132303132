"""A rank's two snapshots: taking one behind a step, and finding the one that all ranks hold.

A rank overwrites the older one only after a step's update, which no rank begins before its own copy
of the newer one is whole. So whenever ranks die, some step is whole on all of them.
"""

import hashlib
import os
import socket
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import torch

from stagewatch.config.progress import Counters
from stagewatch.protocol.job import TrainerJob

from ..checkpoint.manifest import Manifest, first_readable
from ..checkpoint.pieces import Piece
from ..records import Records
from ..topology import Topology
from .buffer import Buffer, Note, buffer_size
from .host_memory import free_memory

MOST_OF_FREE_MEMORY = 0.5
"""A save needs room for one more copy, and the data is read through the page cache."""


class Snapshots:
    """All ranks call its methods together. Without `snapshot_every`, or memory, they do nothing."""

    def __init__(self, job: TrainerJob, topology: Topology, records: Records) -> None:
        self._job, self._topology, self._records = job, topology, records
        self._buffers: list[Buffer] = []
        """The next to be written comes first."""
        self._identity = ""
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="snapshot-writer")
        self._pending: Future[None] | None = None
        on_gpu = topology.device.type == "cuda"
        self._stream = torch.cuda.Stream(topology.device) if on_gpu else None
        self.owes_save = False
        """A checkpoint was due before the restored step, and died with the ranks."""

    def restore(self, pieces: Sequence[Piece], fingerprints: Sequence[str]) -> Manifest | None:
        """Take the memory, and fill the pieces from the newest snapshot that may be used."""
        if not (self._job.snapshots and self._allocate(pieces)):
            return None
        own = self._topology.rank, [(piece.key, piece.values.shape) for piece in pieces]
        facts = self._job.trainer.model_dump_json(), fingerprints, own
        self._identity = hashlib.sha256(repr(facts).encode()).hexdigest()
        saved = self._topology.gather(self._saved())[0]
        chosen = self._choose(saved)
        # A later step is about to be trained again, and must not come back.
        self._buffers.sort(key=lambda buffer: buffer is chosen)
        for buffer in self._buffers:
            if buffer is not chosen:
                buffer.clear()
        self._topology.gather(None)
        if not (chosen and (note := chosen.note())):
            return None
        chosen.read()
        self._records.keep_unsaved(note.metrics)
        rules, done = self._job.trainer.checkpoint, note.manifest.done
        self.owes_save = _crosses(rules.every, saved.step, done.step) or _crosses(
            rules.every_tokens, saved.tokens, done.tokens
        )
        return note.manifest

    def is_due(self, step: int) -> bool:
        every = self._job.trainer.checkpoint.snapshot_every or 1
        return bool(self._buffers) and step % every == 0

    def take(self, manifest: Manifest) -> None:
        """Begin to copy. The pieces must not change until `wait` has returned."""
        note = Note(
            identity=self._identity,
            writer=self._job.checkpoint_dir,
            manifest=manifest.model_copy(update={"shapes": {}}),
            metrics=self._records.unsaved(),
        )
        if self._stream:
            self._stream.wait_stream(torch.cuda.current_stream())
        self._pending = self._thread.submit(self._write, self._buffers[0], note)
        self._buffers.reverse()

    def wait(self) -> None:
        if self._pending:
            self._pending.result()

    def _write(self, buffer: Buffer, note: Note) -> None:
        with suppress(OSError):  # The buffer then counts as torn.
            if self._stream:
                torch.cuda.set_stream(self._stream)  # For this thread alone.
            buffer.write(note)

    def _pin(self, buffer: Buffer) -> None:
        torch.cuda.set_device(self._topology.device)
        buffer.pin()

    def _allocate(self, pieces: Sequence[Piece]) -> bool:
        paths = self._job.snapshots[int(os.environ["LOCAL_RANK"])]
        problem = self._lack_of_room(paths, buffer_size(pieces))
        try:
            self._buffers = [] if problem else [Buffer(path, pieces) for path in paths]
        except OSError as error:
            problem = f"rank {self._topology.rank} cannot get memory for them ({error.strerror})"
        if problem := next(filter(None, self._topology.gather(problem)), None):
            self._buffers = []
            for path in paths:
                with suppress(OSError):
                    os.truncate(path, 0)
            message = f"no snapshots are taken, so a restart goes back to a checkpoint: {problem}"
            self._records.warn("snapshots_off", message)
        if self._stream:  # CUDA remembers a refusal for each thread, so not on the main one.
            list(self._thread.map(self._pin, self._buffers))
        return not problem

    def _lack_of_room(self, paths: Sequence[str], size: int) -> str | None:
        held = 0
        with suppress(OSError):
            held = sum(min(size, os.stat(path).st_size) for path in paths)
        host, free = socket.gethostname(), free_memory()
        wishes = self._topology.gather((host, len(paths) * size - held))
        needed = sum(wish for its_host, wish in wishes if its_host == host)
        if needed <= MOST_OF_FREE_MEMORY * free:
            return None
        return (
            f"they need {needed / 2**20:,.0f} MiB on {host}, and may take half of the "
            f"{free / 2**20:,.0f} MiB that are free"
        )

    def _saved(self) -> Counters:
        """Where the attempt would begin without a snapshot."""
        manifest = first_readable(map(Path, self._job.resume_from))
        return manifest.done if manifest and not self._job.weights_only else Counters()

    def _choose(self, saved: Counters) -> Buffer | None:
        own = {
            (note.manifest.step, note.writer): buffer
            for buffer in self._buffers
            if (note := buffer.note()) and self._may_use(note, saved)
        }
        common = set.intersection(*self._topology.gather(set(own)))
        for key in sorted(common, reverse=True):
            if all(self._topology.gather(own[key].is_finite())):
                return own[key]
        return None

    def _may_use(self, note: Note, saved: Counters) -> bool:
        """Not if that would leave a gap in the metrics, or among the checkpoints kept for good."""
        step, logged = note.manifest.step, self._job.logged_step
        return (
            note.identity == self._identity
            and saved.step <= step <= (step if logged is None else logged)
            and not _crosses(self._job.trainer.checkpoint.keep_every, saved.step, step)
        )


def _crosses(interval: int | None, start: int, end: int) -> bool:
    return interval is not None and end // interval > start // interval
