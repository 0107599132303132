"""Carries out the service's orders to delete checkpoints, which can take minutes each."""

import logging
import queue
import threading
from collections.abc import Iterable
from pathlib import Path

from stagewatch.errors import StagewatchError

from .run_folder import prune

log = logging.getLogger(__name__)


class Pruner:
    def __init__(self) -> None:
        self._orders: queue.SimpleQueue[str] = queue.SimpleQueue()
        self._taken: set[str] = set()
        self._done: set[str] = set()
        threading.Thread(target=self._run, name="pruner", daemon=True).start()

    @property
    def done(self) -> list[str]:
        return sorted(self._done)

    def order(self, paths: Iterable[str]) -> None:
        for path in paths:
            if path not in self._taken:
                self._taken.add(path)
                self._orders.put(path)

    def forget(self, reported: list[str]) -> None:
        self._done.difference_update(reported)
        self._taken.difference_update(reported)

    def _run(self) -> None:
        while True:
            path = self._orders.get()
            try:
                prune(Path(path))
            except (StagewatchError, OSError) as error:
                # The order counts as answered, or the service would repeat it for ever.
                log.warning("Left %s in place: %s", path, error)
            self._done.add(path)
