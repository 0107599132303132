"""A report for the terminal."""

from collections.abc import Iterator

from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from . import outline
from .model import Report, StackFrame
from .wording import counted, named, printable

MOST_STACKS = 6
MOST_LOG_LINES = 8
STATUS_STYLES = {"suspected": "yellow", "confirmed": "red", "recovered": "green"}


def render_text(report: Report) -> RenderableType:
    """For `rich.console.Console.print`. Nothing in the report is read as markup."""
    colour = "cyan" if report.trigger == "dump" else STATUS_STYLES[report.status]
    parts: list[RenderableType] = [
        _text(outline.title(report), f"bold {colour}"),
        _text(" · ".join(outline.facts(report)), "dim"),
        Text(),
        _text(report.summary, "bold"),
    ]
    for heading, body in _sections(report):
        if body:
            indented = Padding(Group(*body), (0, 0, 0, 2), expand=False)
            parts += [Text(), _text(heading, f"bold {colour}"), indented]
    return Group(*parts)


def _sections(report: Report) -> Iterator[tuple[str, list[RenderableType]]]:
    yield "Culprit", [*_crowds(outline.crowds(report.culprits), "bold")]
    for exception in report.exceptions[: outline.MOST_EXCEPTIONS]:
        shown = (exception.traceback or exception.summary).rstrip()
        yield f"Exception on {named('rank', exception.ranks)}", [_text(shown)]
    yield "What to do", [_text(report.advice)] if report.advice else []
    if report.mismatch:
        yield "Mismatched calls", [_comparison(outline.comparison(report.mismatch))]
    yield "Also found", [_text(f"• {note}") for note in report.notes]
    yield "Held up", [*_crowds(outline.crowds(report.victims), "")]
    yield "Stacks, innermost frame first", [*_stacks(report)]
    for rank, lines in outline.logs(report):
        yield f"Last output of rank {rank}", [_text(line) for line in lines[-MOST_LOG_LINES:]]


def _crowds(crowds: list[outline.Crowd], emphasis: str) -> Iterator[Text]:
    for crowd in crowds:
        yield Text.assemble(
            _text(crowd.who, "bold"),
            _text(f" ({crowd.where})" if crowd.where else "", "dim"),
            _text(f": {crowd.doing}" if crowd.doing else ""),
        )
        if crowd.location:
            yield _text(f"  {crowd.location}", "cyan")
        if crowd.source:
            yield _text(f"    {crowd.source.strip()}", emphasis)


def _comparison(comparison: outline.Comparison) -> Table:
    table = Table(box=None, pad_edge=False, padding=(0, 3, 0, 0))
    table.add_column(no_wrap=True)
    for side in comparison.sides:
        table.add_column(_text(side), overflow="fold")
    for label, values, differs in comparison.rows:
        table.add_row(
            _text(f"{label} ≠", "bold red") if differs else _text(label, "dim"),
            *(_text(value, "bold red" if differs else "") for value in values),
        )
    return table


def _stacks(report: Report) -> Iterator[Text]:
    stacks, left_out = outline.stacks(report, MOST_STACKS)
    for stack in stacks:
        mark = " (culprit)" if stack.culprit else ""
        yield Text.assemble(_text(stack.heading, "bold"), (mark, "red"))
        for frames, folded in stack.stretches:
            if folded:
                yield _text(f"    … {counted(len(frames), 'library frame')}", "dim")
            else:
                yield from (line for frame in frames for line in _frame(frame))
    if left_out:
        yield _text(left_out, "dim")


def _frame(frame: StackFrame) -> Iterator[Text]:
    own = frame.kind == "user"
    yield Text.assemble(
        _text(f"  {'>' if own else ' '} {frame.function}", "bold" if own else ""),
        _text(f"  {outline.place(frame)}", "cyan" if own else "dim"),
        (f"  ({outline.DEVICE_WAIT})" if frame.device_wait else "", "yellow"),
    )
    if frame.source and (own or frame.device_wait):
        yield _text(f"        {frame.source.strip()}")
    for name, value in (frame.locals or {}).items():
        yield _text(f"        {name} = {value}", "dim")


def _text(text: str, style: str = "") -> Text:
    return Text(printable(text), style=style, overflow="fold")
