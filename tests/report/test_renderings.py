import io
import re
from html.parser import HTMLParser
from typing import get_args

import pytest
from markdown_it import MarkdownIt
from rich.console import Console

from stagewatch.report.html import MAX_ENCLOSED_BYTES, render_html
from stagewatch.report.markdown import render_markdown
from stagewatch.report.model import Cause, Party
from stagewatch.report.outline import TITLES
from stagewatch.report.text import render_text
from tests.report import samples


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(re.sub("<style>.*</style>", "", html, flags=re.S))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def terminal(report, full=True):
    console = Console(file=io.StringIO(), width=100)
    console.print(render_text(report, full=full))
    return console.file.getvalue()


def markdown_page(report):
    return Page(MarkdownIt("commonmark").enable("table").render(render_markdown(report)))


@pytest.fixture(params=["terminal", "markdown", "html"])
def read(request):
    """What a reader sees of a report."""
    return {
        "terminal": terminal,
        "markdown": lambda report: markdown_page(report).text,
        "html": lambda report: Page(render_html(report)).text,
    }[request.param]


def test_every_cause_has_a_title():
    assert set(TITLES) == set(get_args(Cause))


def test_verdict_then_line_then_advice_then_victims_and_stacks(read):
    text = read(samples.mismatch())
    order = ["Rank 2 called", "train.py:41", "on every rank", "Call ≠", "Held up", "wrapper_0"]
    places = [text.index(piece) for piece in order]
    assert places == sorted(places)
    stacks = text[text.index("Stacks") :]
    assert stacks.index("save") < stacks.index("step")
    assert "Type ≠" not in text
    assert "idler" not in text
    assert "1 stack of idle library threads" in text


def test_thousands_of_ranks_stay_short():
    report = samples.pipeline(stages=32, width=128)
    for page in (markdown_page(report), Page(render_html(report))):
        assert "ranks 0-3967" in page.text
        assert "more stacks" in page.text
        assert len(page.text.split()) < 2500


def test_the_brief_text_fits_a_screen():
    lines = terminal(samples.pipeline(stages=32, width=128), full=False).splitlines()
    assert len(lines) <= 45
    assert all(line == line.rstrip() for line in lines)
    assert "--full" in lines[-1]
    brief = terminal(samples.mismatch(), full=False)
    assert "> save  train.py:41\n          dist.barrier()" in brief
    assert "wrapper_5" not in brief


def test_a_pasted_dump_without_ranks_names_the_process(read):
    assert "pid 688" in read(samples.report(culprits=[Party(pid=688)]))


@pytest.mark.parametrize(
    "text",
    [
        "[bold]a[/red] :smile: *b* _c_ [d](http://e)",
        '</pre></svg><img src=x onerror="alert(1)"> &amp;',
        "# a | b ``` c",
    ],
)
def test_a_jobs_text_stays_text(read, text):
    assert read(samples.filled_with(text)).count(text) >= 16


def test_a_jobs_text_adds_no_elements():
    hostile = samples.filled_with('x\n```\n"><img src=x>\n\n[a](b) | <script>')
    for page in (markdown_page(hostile), Page(render_html(hostile))):
        assert not {"img", "script", "a"} & {tag for tag, _ in page.tags}


def test_escape_codes_never_reach_the_reader(read):
    assert "\x1b" not in read(samples.filled_with("\x1b[2J\x1b]52;c;aGk=\x07"))


def test_the_html_file_needs_nothing_else():
    page = Page(render_html(samples.mismatch(), bundle_link="evidence/1.json"))
    addresses = {a[key] for _, a in page.tags for key in ("href", "src") if key in a}
    assert addresses == {"data:,", "evidence/1.json"}
    (picture,) = (attributes for tag, attributes in page.tags if tag == "svg")
    assert "ranks 0, 1, 3 waiting for rank 2" in picture["aria-label"]


def test_the_html_file_encloses_its_bundle_unless_that_is_too_large():
    def links(page):
        return [attributes["href"] for tag, attributes in page.tags if tag == "a"]

    report, large = samples.mismatch(), bytes(MAX_ENCLOSED_BYTES + 1)
    page = Page(render_html(report, "1.json", bundle=b"{}", origin="<b>run</b>"))
    assert links(page) == ["data:application/json;base64,e30="]
    assert "<b>run</b>" in page.text
    assert links(Page(render_html(report, "1.json", bundle=large))) == ["1.json"]
    assert "too large to enclose" in Page(render_html(report, bundle=large)).text
