"""`stagewatch diagnose`: a report from dumps, logs or a saved bundle."""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from stagewatch.errors import StagewatchError

LARGEST_FILE = 1 << 30
STANDARD_INPUT = Path("-")
# What lies beside logs in a job's folder, and is never evidence.
_SKIPPED = {
    ".html",
    ".pt",
    ".pth",
    ".bin",
    ".idx",
    ".safetensors",
    ".distcp",
    ".npy",
    ".py",
    ".pyc",
}


def diagnose(
    paths: Annotated[
        list[Path] | None,
        typer.Argument(
            metavar="PATH...",
            help="Files or folders. With none, or with -, standard input is read.",
            show_default=False,
        ),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
    markdown: Annotated[
        bool, typer.Option("--markdown", help="Print it as Markdown, for a bug report.")
    ] = False,
    html: Annotated[
        bool, typer.Option("--html", help="Print it as one self-contained HTML page.")
    ] = False,
    full: Annotated[bool, typer.Option("--full", help="Print every frame of every stack.")] = False,
) -> None:
    """Say why a job hung, from py-spy dumps, faulthandler output, NCCL logs or a saved bundle."""
    from rich.console import Console

    from stagewatch.diagnosis.diagnose import diagnose as diagnose_bundle
    from stagewatch.diagnosis.parsing.read import read_evidence
    from stagewatch.report.html import render_html
    from stagewatch.report.markdown import render_markdown
    from stagewatch.report.text import render_text

    if as_json + markdown + html > 1:
        raise StagewatchError("give only one of --json, --markdown and --html")
    if not paths and sys.stdin.isatty():
        print("Paste the dumps or the log, then press Ctrl-D.", file=sys.stderr)
    report = diagnose_bundle(read_evidence(_sources(paths or [STANDARD_INPUT])))
    if as_json:
        print(report.model_dump_json(indent=2))
    elif markdown or html:
        print(render_markdown(report) if markdown else render_html(report))
    else:
        Console().print(render_text(report, full=full))


def _sources(paths: list[Path]) -> Iterator[tuple[str, str]]:
    for path in paths:
        if path == STANDARD_INPUT:
            yield "standard input", sys.stdin.buffer.read().decode("utf-8-sig", errors="replace")
        else:
            yield from ((str(file), _read(file)) for file in _files(path))


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    files = [
        file
        for file in sorted(path.rglob("*"))
        if file.is_file() and file.suffix not in _SKIPPED
        if not any(part.startswith(".") for part in file.relative_to(path).parts)
    ]
    if not files:
        raise StagewatchError(f"the folder {path} holds no dumps or logs")
    return files


def _read(file: Path) -> str:
    try:
        if (size := file.stat().st_size) > LARGEST_FILE:
            raise StagewatchError(
                f"{file} has {size / LARGEST_FILE:.1f} GiB, and the limit is 1 GiB; give only its "
                "end, as with `tail -c 100M FILE | stagewatch diagnose`"
            )
        return file.read_text(encoding="utf-8-sig", errors="replace")
    except OSError as error:
        raise StagewatchError(f"cannot read {file}: {error.strerror}") from None
