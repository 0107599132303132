"""`stagewatch report` and `dump`."""

from stagewatch.errors import StagewatchError

from .forms import AsHtml, AsMarkdown, Form, Full
from .options import AsJson, RunName, connect


def report(
    run: RunName,
    full: Full = False,
    as_json: AsJson = False,
    markdown: AsMarkdown = False,
    html: AsHtml = False,
) -> None:
    """Show a run's newest hang report, or its newest dump if it has never stalled."""
    form = Form(full, as_json, markdown, html)
    with connect() as client:
        reports = client.reports(run)
    if not reports and as_json:
        print("null")  # To a program, a run that never stalled is an answer.
        return
    if not reports:
        raise StagewatchError(
            f"{run} has not stalled, so it has no report; `stagewatch dump` captures its stacks"
        )
    stalls = [found for found in reports if found.trigger == "stall"]
    form.show((stalls or reports)[-1])


def dump(
    run: RunName,
    full: Full = False,
    as_json: AsJson = False,
    markdown: AsMarkdown = False,
    html: AsHtml = False,
) -> None:
    """Capture the stacks of all of a run's ranks now. The run goes on."""
    form = Form(full, as_json, markdown, html)
    with connect() as client:
        form.show(client.dump(run))
