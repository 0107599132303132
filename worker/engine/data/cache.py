"""Makes a file of tokens once, however many ranks and nodes ask for it at the same time."""

import fcntl
import json
import os
import re
import time
import uuid
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from hashlib import sha256
from pathlib import Path
from socket import gethostname
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stagewatch.errors import StagewatchError

from .tokens import TokenFile

FORMAT_VERSION = 3
UNUSED_DAYS = 30
_OURS = re.compile(r"([0-9a-f]{32}\.v\d+)\.")
_HASHED_END = 1 << 20
_POLL_SECONDS = 0.1

OnProgress = Callable[[Path, float | None], None]
"""Gets the source and the share of it that is done; None when another process does the work."""
OnShare = Callable[[float], None]


class Block(NamedTuple):
    tokens: NDArray[Any]
    documents: NDArray[Any]
    """Where in it documents begin."""


Make = Callable[[OnShare, Counter[str]], Iterator[Block]]
"""Gives an entry's content, says how far it is, and counts what is to be kept as its facts."""


@dataclass(frozen=True)
class Cache:
    folder: Path
    on_progress: OnProgress

    def get(self, source: Path, identity: object, dtype: np.dtype[Any], make: Make) -> TokenFile:
        """`identity` is JSON, and holds all that the content depends on."""
        key = sha256(json.dumps(identity).encode()).hexdigest()[:32]
        entry = self.folder / f"{key}.v{FORMAT_VERSION}.tokens"
        tell = partial(self.on_progress, source)
        if not (tokens := _whole(entry, dtype)):
            try:
                with _turn(entry, lambda: bool(_whole(entry, dtype)), lambda: tell(None)):
                    tokens = _whole(entry, dtype) or _store(entry, dtype, partial(make, tell))
            except OSError as error:
                raise StagewatchError(
                    f"cannot tokenize {source} into {self.folder}: {error.strerror}; make room "
                    "there, or set STAGEWATCH_HOME to a folder that can be written and locked"
                ) from error
        tokens.mark_used()
        return tokens

    def prune(self) -> None:
        """Removes the entries that nothing has opened or read for UNUSED_DAYS."""
        entries = defaultdict(list)
        for path in self.folder.glob("*"):
            if match := _OURS.match(path.name):
                entries[match[1]].append(path)
        oldest = time.time() - UNUSED_DAYS * 86400
        for paths in entries.values():
            with suppress(OSError):  # Another rank was quicker, or the entry is another user's.
                if all(max(s.st_atime, s.st_mtime) < oldest for s in map(Path.stat, paths)):
                    for path in paths:
                        path.unlink()


def identify(files: Sequence[Path]) -> str:
    """Hashing a terabyte at every start is too slow, so times and the two ends stand in for it."""
    digest = sha256()
    for path in files:
        status = path.stat()
        # `cp -p` and rsync put the modification time back, which they cannot do to the other.
        facts = [str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns]
        digest.update(json.dumps(facts).encode())
        with path.open("rb", buffering=0) as file:
            digest.update(file.read(end := max(_HASHED_END // len(files), 1)))
            file.seek(max(status.st_size - end, 0))
            digest.update(file.read(end))
    return digest.hexdigest()


def _whole(entry: Path, dtype: np.dtype[Any]) -> TokenFile | None:
    """None unless the entry has the size that was written; a copy of a cache may be cut short."""
    with suppress(OSError, ValueError):
        written = json.loads(entry.with_suffix(".written").read_text())
        sizes = [path.stat().st_size for path in (entry, entry.with_suffix(".documents"))]
        if sizes == written["sizes"]:
            return _opened(entry, dtype, written)
    return None


def _opened(entry: Path, dtype: np.dtype[Any], written: dict[str, Any]) -> TokenFile:
    count, documents = written["sizes"][0] // dtype.itemsize, partial(_documents, entry)
    return TokenFile(
        entry, dtype, count, documents, digest=written["digest"], facts=Counter(written["facts"])
    )


def _documents(entry: Path, first: int, end: int) -> NDArray[np.int64]:
    starts = np.memmap(entry.with_suffix(".documents"), "<i8", "r")
    low, high = starts.searchsorted([first, end])
    return starts[low:high]


def _store(
    entry: Path, dtype: np.dtype[Any], make: Callable[[Counter[str]], Iterator[Block]]
) -> TokenFile:
    for draft in _drafts(entry):
        with suppress(FileNotFoundError):  # Another node's may be alive, where locks are local.
            if f".{gethostname()}." in draft.name or time.time() - draft.stat().st_mtime > 3600:
                draft.unlink()
    digest, sizes, facts = sha256(), [0, 0], Counter[str]()
    with (
        _replacing(entry, entry) as file,
        _replacing(entry, entry.with_suffix(".documents")) as index,
    ):
        for block in make(facts):
            starts = block.documents.astype("<i8") + sizes[0] // dtype.itemsize
            sizes[1] += index.write(starts.tobytes())
            sizes[0] += file.write(content := block.tokens.astype(dtype, copy=False).tobytes())
            digest.update(content)
    written = {"sizes": sizes, "digest": digest.hexdigest(), "facts": facts}
    with _replacing(entry, entry.with_suffix(".written")) as file:
        file.write(json.dumps(written).encode())
    return _opened(entry, dtype, written)


def _drafts(entry: Path) -> Iterator[Path]:
    return entry.parent.glob(f"{entry.name}.*.draft")


@contextmanager
def _turn(
    entry: Path, is_done: Callable[[], bool], on_growth: Callable[[], None]
) -> Iterator[None]:
    """Waits for the entry's lock. Waiting counts as progress only while its holder makes some."""
    entry.parent.mkdir(parents=True, exist_ok=True)
    written = 0
    with entry.with_suffix(".lock").open("a") as lock:
        while not _try_lock(lock.fileno()) and not is_done():
            time.sleep(_POLL_SECONDS)
            with suppress(FileNotFoundError):
                before, written = written, sum(draft.stat().st_size for draft in _drafts(entry))
                if written != before:
                    on_growth()
        yield


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


@contextmanager
def _replacing(entry: Path, path: Path) -> Iterator[BinaryIO]:
    # Its own name, since some network file systems lock only within a node.
    draft = entry.with_name(f"{entry.name}.{gethostname()}.{uuid.uuid4().hex}.draft")
    try:
        with draft.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
