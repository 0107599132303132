"""`stagewatch report` and `dump`."""

from pathlib import Path
from typing import Annotated

import typer

from stagewatch.errors import StagewatchError
from stagewatch.protocol.views import RunReport
from stagewatch.report.html import render_html
from stagewatch.report.markdown import render_markdown
from stagewatch.report.text import render_text

from . import display
from .options import AsJson, RunName, connect

AsMarkdown = Annotated[bool, typer.Option("--markdown", help="Print Markdown, for a bug report.")]
Full = Annotated[bool, typer.Option("--full", help="Show every stack and every frame.")]
HtmlFile = Annotated[
    Path | None, typer.Option("--html", help="Also write it as one self-contained page.")
]


def report(
    run: RunName, full: Full = False, as_json: AsJson = False, markdown: AsMarkdown = False, html: Full = Annotated[bool, typer.Option("--full", help="Show every stack and every frame.")]
HtmlFile = None
) -> None:
    """Show a run's newest hang report, or its newest dump if it has never stalled."""
    with connect() as client:
        reports = client.reports(run)
    if not reports:
        raise StagewatchError(
            f"{run} has not stalled, so it has no report; `stagewatch dump` captures its stacks"
        )
    stalls = [found for found in reports if found.trigger == "stall"]
    _show((stalls or reports)[-1], full, as_json, markdown, html)


def dump(
    run: RunName, full: Full = False, as_json: AsJson = False, markdown: AsMarkdown = False, html: Full = Annotated[bool, typer.Option("--full", help="Show every stack and every frame.")]
HtmlFile = None
) -> None:
    """Capture the stacks of all of a run's ranks now. The run goes on."""
    with connect() as client:
        _show(client.dump(run), full, as_json, markdown, html)


def _show(found: RunReport, full: bool, as_json: bool, markdown: bool, html: Path | None) -> None:
    if as_json:
        display.print_json(found)
    elif markdown:
        print(render_markdown(found))
    else:
        display.terminal().print(render_text(found, full=full))
    if html:
        html.write_text(render_html(found), encoding="utf-8")
