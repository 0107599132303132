"""Finds the command that started a job in what `bash -x` printed."""

import re

from stagewatch.errors import StagewatchError

HOW_TO_TRACE = (
    "To get its trace without launching anything, put `:` and a space before the command that "
    "launches the job, run `bash -x SCRIPT 2> trace.log`, and import trace.log"
)

# `srun --label` and loggers put a task's number or a time first, and PS4 may add the script's line.
_START = re.compile(
    r"""^[ \t]*+(?:\d+:[ ]|\[[^\]\n]{1,60}\][ ]?|\d{4}-\d\d-\d\d[T ][\d:.,+Z-]+[ ])?
        \++
        (?:[ ]?(?:\([^()\n]{1,200}\)|\[[^\]\n]{1,200}\]|[^\s=']{0,200}:\d+[^\s=']{0,80}):?)?
        [ ]+""",
    re.MULTILINE | re.VERBOSE,
)
# Beware of a possessive repeat of a group: Python 3.11.2 keeps part of a try that fails.
_ENTRY = re.compile(r"(?:\$'(?:\\.|[^'\\])*+'|'[^']*+'|\\.|[^\n'\\])+", re.DOTALL)
_ESCAPED = re.compile(r"'[^']*+'|\\.|\$'((?:\\.|[^'\\])*+)'", re.DOTALL)
_ASSIGNMENTS = re.compile(
    r"(?:\w+(?:\[[^\]]*\])?\+?=(?:\(.*|(?:'[^']*+'|\\.|[^\s'\\])*)\s*)*", re.S
)
_MODEL = re.compile(r"--(?:encoder[-_])?num[-_]layers\b")
_ASSIGNS = {"export", "declare", "local", "readonly", "typeset", "set"}
_STARTS_NOTHING = _ASSIGNS | {"for", "case", "eval", "'['", "[[", "test"}
_PRINTS = {"echo", "printf"}


def traced_command(text: str) -> str | None:
    """The last command that ran with a model's flags, or None if the text is no trace."""
    before, *entries = _START.split(text)
    found: dict[tuple[bool, bool], str] = {}
    # An entry ends with its line, unless a quote is open. The job's own output may follow it.
    for entry in filter(None, map(_ENTRY.match, entries)):
        line = _ESCAPED.sub(_plainly_quoted, entry[0])
        assigned = _ASSIGNMENTS.match(line)
        command = line[assigned.end() if assigned else 0 :]
        program = command.partition(" ")[0]
        if _MODEL.search(command) and program not in _STARTS_NOTHING:
            # A dry run only prints the command, and a converter may follow it.
            found[program not in _PRINTS, "pretrain" in command] = command
    if not found and (_MODEL.search(before) or not entries):
        return None
    if not found:
        raise StagewatchError(
            "the trace has no command with --num-layers. Did the script end before it launched "
            "the job, or does another script do that? To trace those that it starts too, "
            "run `env SHELLOPTS=xtrace bash SCRIPT`"
        )
    return found[max(found)]


def _plainly_quoted(part: re.Match[str]) -> str:
    """Bash writes `$'...'` around a word with a tab or a line end."""
    if part[1] is None:
        return part[0]
    plain = {"n": "\n", "t": "\t", "r": " ", "'": "'\\''"}
    return "'" + re.sub(r"\\(.)", lambda escape: plain.get(escape[1], escape[1]), part[1]) + "'"
