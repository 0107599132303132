"""A report as a web page: one file that needs nothing else, or the same inside the dashboard."""

import base64
import hashlib
from functools import cache
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup

from . import outline
from .graph import merge_waits
from .model import Report
from .picture import draw
from .wording import code_spans, counted, named, printable

ASSETS = Path(__file__).with_name("assets")
MOST_STACKS = 40


def render_html(report: Report, bundle_link: str | None = None) -> str:
    """The whole file. `bundle_link` is the address of the evidence bundle, relative to it."""
    style = "".join((ASSETS / name).read_text("utf-8") for name in ("theme.css", "report.css"))
    page = _templates().get_template("standalone.html")
    return page.render(
        title=outline.title(report),
        style=Markup(style),
        style_hash=base64.b64encode(hashlib.sha256(style.encode()).digest()).decode(),
        article=render_article(report, {"Evidence bundle": bundle_link} if bundle_link else {}),
    )


def render_article(report: Report, downloads: dict[str, str]) -> Markup:
    """The report's part of a page that has the two style sheets. Downloads are label: address."""
    graph = merge_waits(report)
    stacks, left_out = outline.stacks(report, MOST_STACKS)
    article = _templates().get_template("article.html")
    return Markup(
        article.render(
            report=report,
            outline=outline,
            picture=draw(graph) if graph.nodes else None,
            stacks=stacks,
            left_out=left_out,
            downloads=downloads,
        )
    )


@cache
def _templates() -> Environment:
    environment = Environment(
        loader=FileSystemLoader(ASSETS),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    environment.globals.update(code_spans=code_spans, counted=counted, named=named)
    return environment
