"""`stagewatch.Client`."""

import hashlib
import time
import uuid
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, Literal

from stagewatch.config.load import merge
from stagewatch.config.spec import RunSpec
from stagewatch.errors import ApiError, ServerUnreachable, StagewatchError
from stagewatch.protocol import views
from stagewatch.protocol.views import (
    RESTING_STATES,
    Event,
    LogLine,
    Run,
    RunMetrics,
    RunReport,
    RunState,
)

from .packing import pack
from .reading import Reader, RunRef, given
from .submission import git_commit, read_submission

Overrides = Mapping[str, Any] | None
Update = Run | Event | RunMetrics | LogLine

UPDATES: dict[str, type[Update]] = {
    "run": Run,
    "end": Run,
    "event": Event,
    "metrics": RunMetrics,
    "log": LogLine,
}
DELETED_AT_ONCE = 20
"""So that each request is answered within its time limit."""
OUTAGE_SECONDS = 600
"""How long `wait` and `stream` bear with a server that has gone away."""


class Client(Reader):
    """Submits, follows and controls runs.

    The URL and the token default to `STAGEWATCH_URL` and `STAGEWATCH_TOKEN`, then to those of the
    server in `STAGEWATCH_HOME`. A request that gets no answer is retried for `retry_for` seconds,
    in a way that never submits a run twice. A refusal raises `ApiError`.
    """

    # Starting runs

    def submit(
        self,
        spec: RunSpec | Mapping[str, Any] | str | PathLike[str],
        overrides: Overrides = None,
        *,
        upload: bool = True,
        dedicated: bool = False,
        idempotency_key: str | None = None,
    ) -> Run:
        """Submit a spec or a spec file. `overrides` takes nested or dotted keys.

        A file whose script has a relative path takes its folder along, unless `upload` is false.
        A `dedicated` run waits for workers that are started for it alone.
        """
        if isinstance(spec, RunSpec):
            spec = spec.model_dump(mode="json", exclude_none=True)
        if isinstance(spec, Mapping):
            body = merge(dict(spec), dict(overrides or {}))
        else:
            body, folder = read_submission(Path(spec), overrides or {}, upload=upload)
            if folder is not None:
                body["script"]["code"] = self.upload(folder)
                body["script"].setdefault("commit", git_commit(folder))
        return self._start("/v1/runs", body, idempotency_key, dedicated=dedicated)

    def submit_config(
        self,
        name: str,
        overrides: Overrides = None,
        *,
        version: int | None = None,
        dedicated: bool = False,
        idempotency_key: str | None = None,
    ) -> Run:
        """Submit a stored config, by default its newest version."""
        body = {"config": name, "version": version, "overrides": dict(overrides or {})}
        return self._start("/v1/runs", body, idempotency_key, dedicated=dedicated)

    def store_config(self, name: str, spec: Mapping[str, Any]) -> views.Stored:
        """It gets a new version, unless its newest is the same."""
        return self._store("/v1/configs", name, spec)

    def store_curriculum(self, name: str, spec: Mapping[str, Any]) -> views.Stored:
        """It gets a new version, unless its newest is the same."""
        return self._store("/v1/curricula", name, spec)

    def upload(self, folder: str | PathLike[str]) -> str:
        """Upload a project folder, and return the value for `script.code`."""
        archive = pack(Path(folder).absolute())
        digest = hashlib.sha256(archive).hexdigest()
        self._connection.request("PUT", f"/v1/code/{digest}", content=archive)
        return digest

    def clone(
        self,
        run: RunRef,
        overrides: Overrides = None,
        *,
        step: int | Literal["latest"] | None = None,
        weights_only: bool = False,
    ) -> Run:
        """A new run with this one's spec, from its checkpoint at `step` if that is given."""
        body = {"overrides": dict(overrides or {}), "step": step, "weights_only": weights_only}
        return self._start(self._path(run, "clone"), body)

    def rollback(
        self,
        run: RunRef,
        step: int,
        skip_steps: Sequence[int | tuple[int, int]] = (),
        overrides: Overrides = None,
        *,
        cancel: bool = False,
    ) -> Run:
        """A new run from the checkpoint at `step` that leaves out the data of `skip_steps`."""
        body = {"step": step, "skip_steps": skip_steps, "cancel": cancel}
        return self._start(
            self._path(run, "rollback"), {**body, "overrides": dict(overrides or {})}
        )

    # Controlling runs

    def pause(self, run: RunRef) -> Run:
        return self._call(Run, "POST", self._path(run, "pause"))

    def resume(self, run: RunRef, overrides: Overrides = None) -> Run:
        body = {"overrides": dict(overrides or {})}
        return self._call(Run, "POST", self._path(run, "resume"), json=body)

    def cancel(self, run: RunRef) -> Run:
        return self._call(Run, "POST", self._path(run, "cancel"))

    def label(
        self, run: RunRef, *, tags: Sequence[str] | None = None, notes: str | None = None
    ) -> Run:
        """Replace the run's tags, its notes or both."""
        return self._call(Run, "PATCH", self._path(run), json=given(tags=tags, notes=notes))

    def delete(self, run: RunRef) -> None:
        """Delete a finished run with its metrics, logs, reports and checkpoints."""
        # By id, so that a retry cannot reach an older run of the same name.
        self._connection.request("DELETE", self._path(self.controlled(run)))

    def controlled(self, run: RunRef) -> Run:
        """Like `run`, but refuses one that you may not change, or a name that may mean another."""
        return self.label(run)

    def delete_runs(
        self,
        *,
        older_than_days: float | None = None,
        states: Sequence[str] = (),
        search: str = "",
        ids: Sequence[str] | None = None,
        dry_run: bool = False,
    ) -> views.Deleted:
        """Delete the finished runs that match, except those that are pinned or that others need."""
        filters = {"older_than_days": older_than_days, "states": states, "search": search}
        post = partial(self._call, views.Deleted, "POST", "/v1/run-deletions")
        result = views.Deleted()
        if ids is None:
            matched = post(json=filters | {"dry_run": True})
            if dry_run:
                return matched
            ids, result.kept = [run.id for run in matched.deleted], matched.kept
        for first in range(0, len(ids), DELETED_AT_ONCE):
            batch = {"ids": ids[first : first + DELETED_AT_ONCE], "dry_run": dry_run}
            for name, items in post(json=filters | batch):
                getattr(result, name).extend(items)
        return result

    def dump(self, run: RunRef, *, timeout: float = 120) -> RunReport:
        """Capture every rank's stacks, without disturbing the run."""
        asked = self.run(run)
        report_id = self._call(views.Dump, "POST", self._path(asked, "dump")).report_id
        return self._await_report(asked, report_id, timeout)

    def profile(self, run: RunRef, seconds: float = 10) -> RunReport:
        """Measure for so long where the ranks' time goes, without disturbing the run."""
        asked = self.run(run)
        order = self._call(
            views.Dump, "POST", self._path(asked, "profile"), json={"seconds": seconds}
        )
        return self._await_report(asked, order.report_id, seconds + 120)

    def _await_report(self, asked: Run, report_id: str, timeout: float) -> RunReport:
        deadline = time.monotonic() + timeout
        while True:
            now = self.run(asked)
            try:
                return self.report(report_id)
            except ApiError as error:
                if error.status != 404:
                    raise
            if now.state in {*RESTING_STATES, "queued"} or now.attempt > asked.attempt:
                raise StagewatchError(f"the ranks of run {now.id} ended before they were captured")
            if time.monotonic() > deadline:
                raise StagewatchError(f"no answer of run {now.id} has come in {timeout:g} s")
            time.sleep(0.25)

    # Following runs

    def wait(
        self,
        run: RunRef,
        states: Collection[RunState] = RESTING_STATES,
        *,
        timeout: float | None = None,
    ) -> Run:
        """Return the run once it is in one of `states`, or has finished. Raises TimeoutError."""
        started = answered = time.monotonic()
        current = self.run(run)
        while current.state not in {*states, *views.FINISHED_STATES}:
            if timeout is not None and time.monotonic() - started > timeout:
                raise TimeoutError(f"run {current.id} is still {current.state} after {timeout} s")
            time.sleep(0.25 if time.monotonic() - started < 120 else 2)
            try:
                current, answered = self.run(current), time.monotonic()
            except ServerUnreachable:
                if time.monotonic() - answered > OUTAGE_SECONDS:
                    raise
        return current

    def stream(
        self, run: RunRef, *, metrics: bool = True, logs: bool = False, after_log: int | None = None
    ) -> Iterator[Update]:
        """Yield the run's changes until it finishes or pauses, across restarts of the server."""
        path = self._path(self.run(run), "stream")
        query = given(metrics=metrics, logs=logs, after_log=after_log)
        headers: dict[str, str] = {}
        away_since = None
        while True:
            try:
                for sent in self._connection.events(path, params=query, headers=headers):
                    away_since = None
                    headers = {"Last-Event-ID": sent.id} if sent.id else headers
                    if sent.event in UPDATES:
                        yield UPDATES[sent.event].model_validate_json(sent.data)
                    if sent.event == "end":
                        return
            except ServerUnreachable:
                away_since = away_since or time.monotonic()
                if time.monotonic() - away_since > OUTAGE_SECONDS:
                    raise
            time.sleep(0.5)

    def _start(self, path: str, body: object, key: str | None = None, **query: Any) -> Run:
        return self._call(Run, "POST", path, json=body, headers=_once(key), params=query)

    def _store(self, path: str, name: str, spec: Mapping[str, Any]) -> views.Stored:
        body = {"name": name, "spec": dict(spec)}
        return self._call(views.Stored, "POST", path, json=body, headers=_once())


def _once(key: str | None = None) -> dict[str, str]:
    return {"Idempotency-Key": key or uuid.uuid4().hex}
