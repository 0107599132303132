"""Where `watch` keeps its reports, and how it tells of them."""

import contextlib
import os
import secrets
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from rich.console import RenderableType
from rich.text import Text

from stagewatch.cli.display import terminal
from stagewatch.diagnosis.evidence import Bundle
from stagewatch.errors import StagewatchError
from stagewatch.report.html import render_html
from stagewatch.report.model import Report
from stagewatch.report.text import render_text
from stagewatch.report.wording import printable
from stagewatch.slowness.evidence import Profiles
from stagewatch.slowness.trace import perfetto_trace

EVIDENCE_FOLDER = "evidence"
SLOW_FOLDER, TRACE_FOLDER = "slow", "traces"
HOOK_SECONDS = 60


def say(message: str) -> None:
    _show(Text(f"stagewatch: {printable(message)}"), soft_wrap=True)


def _show(content: RenderableType, soft_wrap: bool = False) -> None:
    console = terminal(stderr=True)
    with console.capture() as rendered:
        console.print(content, soft_wrap=soft_wrap)
    with contextlib.suppress(OSError):  # A closed or full stream is no reason to stop guarding.
        sys.stderr.write(rendered.get())
        sys.stderr.flush()


def replace_file(path: Path, content: bytes, scratch: Path) -> None:
    """Readers see the old content or the new, and no other file beside it."""
    for folder in {scratch, path.parent}:
        folder.mkdir(parents=True, exist_ok=True)
    part = scratch / f"{path.name}.part"
    part.write_bytes(content)
    part.replace(path)


class ReportFolder:
    def __init__(self, folder: Path, on_report: str | None) -> None:
        self.path = folder.expanduser().absolute()
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            problem = None if os.access(self.path, os.W_OK) else "Permission denied"
        except OSError as error:
            problem = error.strerror
        if problem:
            raise StagewatchError(
                f"cannot keep reports in {self.path}: {problem}; choose another --report-dir"
            )
        self._on_report = on_report
        self.also_to: Callable[[str, Report, Bundle, bool], object] | None = None
        """It gets each report's name, the report, its evidence, and whether it is news."""
        self._hooks = ThreadPoolExecutor(1)

    def new_name(self, kind: str = "hang") -> str:
        return f"{kind}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"

    def publish(self, name: str, report: Report, bundle: Bundle, before: Report | None) -> None:
        """Write the report anew. Print it, and run the user's command, only if it is news."""
        news = before is None or _verdict(before) != _verdict(report)
        if news and report.status == "recovered":
            say("the job went on by itself")
        elif news:
            _show(render_text(report))
        if self.also_to:
            self.also_to(name, report, bundle, news)
        if _save(self.path, name, report, bundle.to_json()) and news:
            say(f"{report.status} report: {self.path / name}.html")
            if self._on_report:
                self._hooks.submit(_run_hook, self._on_report, self.path / f"{name}.json")

    def publish_slowdown(self, report: Report, profiles: Profiles) -> None:
        """Apart from the hang reports, and from the command that acts on those."""
        _show(render_text(report))
        folder, name = self.path / SLOW_FOLDER, self.new_name("slow")
        if _save(folder, name, report, profiles.to_json(), perfetto_trace(profiles.profiles[-1])):
            say(f"the job goes on; slowdown report: {folder / name}.html")

    def close(self) -> None:
        self._hooks.shutdown()


def _save(
    folder: Path, name: str, report: Report, evidence: bytes, trace: bytes | None = None
) -> bool:
    """The report's JSON comes last, so that whoever finds it finds the rest too."""
    link = f"{EVIDENCE_FOLDER}/{name}.json"
    files = {link: evidence} | ({f"{TRACE_FOLDER}/{name}.json": trace} if trace else {})
    files[f"{name}.html"] = render_html(report, link, bundle=evidence, trace=trace).encode()
    files[f"{name}.json"] = report.model_dump_json(indent=2).encode()
    try:
        for file, content in files.items():
            replace_file(folder / file, content, folder / EVIDENCE_FOLDER)
    except OSError as error:
        say(f"warning: the report could not be saved: {error}")
        return False
    return True


def _verdict(report: Report) -> tuple[str, str, set[int | None]]:
    return report.status, report.cause, {culprit.rank for culprit in report.culprits}


def _run_hook(command: str, report: Path) -> None:
    """The path is an argument of the shell, so that it is never read as code."""
    signal.pthread_sigmask(signal.SIG_SETMASK, [])  # It would inherit those that `watch` blocks.
    hook = subprocess.Popen(
        ["/bin/sh", "-c", f'{command.rstrip()} "$1"', "stagewatch", report],
        stdin=subprocess.DEVNULL,
        stdout=sys.stderr,
        start_new_session=True,
    )
    try:
        if status := hook.wait(HOOK_SECONDS):
            say(f"warning: the --on-report command exited with status {status}")
    except subprocess.TimeoutExpired:
        os.killpg(hook.pid, signal.SIGKILL)
        hook.wait()
        say(f"warning: the --on-report command was ended after {HOOK_SECONDS} s")
