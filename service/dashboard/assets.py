"""The files that pages load: one style sheet, and each page's modules joined into one script.

A run's page would otherwise make three dozen requests, in four waves, before its first chart.
"""

import hashlib
import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from stagewatch.report.html import STYLE_SHEETS

STATIC = Path(__file__).with_name("static")

_IMPORT = re.compile(r'^import (\{ [\w$]+(?:, [\w$]+)* \}) from "(.+)";$', re.MULTILINE)
_EXPORT = re.compile(r"^export ((?:const|class|function|async function) ([\w$]+))", re.MULTILINE)
_OTHER_FORM = re.compile(r"^(?:import|export)\b.*", re.MULTILINE)


@dataclass(frozen=True)
class Asset:
    text: str
    media_type: str
    version: str


@cache
def assets() -> dict[str, Asset]:
    """By their names under /static."""
    sheets = [*STYLE_SHEETS, *sorted(STATIC.glob("css/*.css"))]
    scripts = {page.name: join_modules(page) for page in STATIC.glob("js/pages/*.js")}
    scripts["theme.js"] = (STATIC / "js/theme.js").read_text("utf-8")
    return {
        "logo.svg": _asset((STATIC / "logo.svg").read_text("utf-8"), "image/svg+xml"),
        "style.css": _asset("".join(sheet.read_text("utf-8") for sheet in sheets), "text/css"),
        **{name: _asset(script, "text/javascript") for name, script in scripts.items()},
    }


def address(name: str) -> str:
    """It changes with the content, so browsers may keep what they get from it."""
    return f"/static/{name}?v={assets()[name].version}"


def join_modules(entry: Path) -> str:
    """The module after all that it imports, each in a function that returns its exports."""
    joined: dict[Path, str] = {}

    def add(module: Path) -> str:
        place = f'modules["{module.parent.name}/{module.stem}"]'
        if module not in joined:
            source = module.read_text("utf-8")
            exports = ", ".join(name for _, name in _EXPORT.findall(source))
            body = _IMPORT.sub(
                lambda found: f"const {found[1]} = {add((module.parent / found[2]).resolve())};",
                _EXPORT.sub(r"\1", source),
            )
            if other := _OTHER_FORM.search(body):
                raise ValueError(f"{module.name} has a form that cannot be joined: {other[0]}")
            joined[module] = f"{place} = (() => {{\n{body}return {{ {exports} }};\n}})();\n"
        return place

    add(entry)
    return "const modules = {};\n" + "".join(joined.values())


def _asset(text: str, media_type: str) -> Asset:
    return Asset(text, media_type, hashlib.sha256(text.encode()).hexdigest()[:12])
