"""Splits a saved command line into its launcher, script and flags, without running a shell."""

import re
import shlex
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import takewhile

from stagewatch.errors import StagewatchError
from stagewatch.report.wording import COLOUR_CODE

from ..problems import shown
from .placeholders import GAP, refuse_unfilled, variables_in
from .trace import HOW_TO_TRACE, traced_command

MAX_CHARACTERS = 2**18

_TOKEN = re.compile(
    rf"""(?P<comment>\#[^\n]*)
      | (?P<word>(?!\d>)(?:{GAP}|'[^']*'|"(?:\\.|[^"\\])*+"|\\.|[^\s'"\\<>|&;])+)
      | (?P<operator>\d?>>?&?|[<|&;]+|\n)
      | (?P<stray>\S)""",
    re.VERBOSE | re.DOTALL,
)
_FLAG = re.compile(r"--?[A-Za-z][\w-]*(=.*)?", re.ASCII | re.DOTALL)
_SCRIPT = re.compile(r"\A#!|^[ \t]*+(?:export )?\w++\+?=\S*(?:[\"'(]|$)", re.MULTILINE)


class _Operator(str):
    """A pipe, a redirection or a line's end, as opposed to a quoted word that looks like one."""


@dataclass(frozen=True)
class Command:
    launcher: list[str]
    script: str
    """Empty when the text names none."""
    flags: list[tuple[str, list[str]]]
    """Each flag's name, spelled with hyphens, and its values."""
    after: list[str]
    """What the shell does with the command's output, or runs next."""
    from_script: bool = False

    def refuse_gaps(self, gaps: list[str]) -> None:
        _refuse_gaps(gaps, self.from_script)


def parse_command(text: str) -> Command:
    """Variables are left in the words. Whether one matters depends on where it stands."""
    text = COLOUR_CODE.sub("", text).replace("\N{NO-BREAK SPACE}", " ")
    text = re.sub(r"(?m)^```.*$", "", text.replace("\r\n", "\n"))
    traced = traced_command(text)
    if len(traced or text) > MAX_CHARACTERS:
        raise StagewatchError("the command is over the limit of 256 KiB; is it the right file?")
    if traced:
        return _parse(traced)
    gaps = variables_in(re.sub(r"(?m)(?:^|\s)#.*", "", text))
    is_script = bool(_SCRIPT.search(text))
    try:
        command = replace(_parse(text), from_script=is_script)
    except StagewatchError:
        _refuse_gaps(gaps if is_script else [], is_script)
        raise
    if not any(name.endswith("num-layers") for name, _ in command.flags):
        command.refuse_gaps(gaps)
    # What looked like the command may be the first part of a variable that a later line runs.
    later = takewhile(lambda word: word not in ("\n", ";", "&&"), command.after)
    command.refuse_gaps(variables_in(" ".join(command.after[len(list(later)) :])))
    return command


def _refuse_gaps(gaps: list[str], from_script: bool) -> None:
    if from_script:
        refuse_unfilled("the script", gaps[:8], f"; `import` runs no script. {HOW_TO_TRACE}")
    refuse_unfilled("the command", gaps, f", or import its script's trace. {HOW_TO_TRACE}")


def _parse(text: str) -> Command:
    words = _split(text)
    if dashed := [word for word in words if word.startswith(("\N{EN DASH}", "\N{EM DASH}"))]:
        raise StagewatchError(f"{shown(dashed[0])} starts with a typographic dash; write --")
    first = _first_argument(words)
    end = _end_of_command(words, first)
    script = words[first - 1] if first and words[first - 1].endswith(".py") else ""
    return Command(
        launcher=[word for word in words[: first - bool(script)] if word != "\n"],
        script=script,
        flags=group_flags([word for word in words[first:end] if word != "\n"]),
        after=words[end:],
    )


def group_flags(words: list[str]) -> list[tuple[str, list[str]]]:
    """Words before the first flag come under an empty name."""
    flags: list[tuple[str, list[str]]] = []
    for word in words:
        if _FLAG.fullmatch(word):
            name, equals, value = word.partition("=")
            flags.append((name.replace("_", "-"), [value] if equals else []))
        elif flags:
            flags[-1][1].append(word)
        else:
            flags.append(("", [word]))
    return flags


def _split(text: str, quoted: bool = False) -> list[str]:
    text = re.sub(r"(?m)^[ \t]*+#.*\n", "", text)
    text = re.sub(r"\\[ \t]*+(?:#.*)?(?:\n|\Z)", " ", text)
    code = _TOKEN.sub(lambda token: "" if token["comment"] else token[0], text)
    words: list[str] = []
    for token in _TOKEN.finditer(code):
        if token["stray"]:
            rest = code[token.start() :]
            raise StagewatchError(f"the command has a quote that is never closed: {shown(rest)}")
        if token["operator"]:
            words.append(_Operator(token[0]))
            continue
        word = _unquoted(token[0])
        # `srun bash -c "python pretrain_gpt.py ..."` holds the command in one word.
        words += _split(word, True) if not quoted and re.search(r"\.py\s", word) else [word]
    return words


def _unquoted(word: str) -> str:
    """A variable may hold spaces, or quotes that pair with none."""
    with suppress(ValueError):
        return " ".join(shlex.split(word)) if re.search(r"""['"\\]""", word) else word
    return word


def _first_argument(words: list[str]) -> int:
    """Where the training script's own arguments begin."""
    scripts = [index for index, word in enumerate(words) if word.endswith(".py")]
    pretraining = [index for index in scripts if "pretrain" in words[index].rpartition("/")[2]]
    if len(pretraining) > 1:
        raise StagewatchError("the file holds several training commands; keep one")
    if scripts:
        return (pretraining or scripts)[-1] + 1
    modules = [index + 2 for index, word in enumerate(words) if word in ("-m", "--module")]
    flags = (index for index, word in enumerate(words) if _FLAG.fullmatch(word))
    return min(modules[-1], len(words)) if modules else next(flags, len(words))


def _end_of_command(words: list[str], first: int) -> int:
    """Pasted lines lose their backslashes, so a line's end counts only after the last flag, and
    not before a number."""
    operators = [i for i in range(first, len(words)) if isinstance(words[i], _Operator)]
    end = next((i for i in operators if words[i] != "\n"), len(words))
    last_flag = max((i for i in range(first, end) if words[i].startswith("--")), default=first)
    ends = (
        i for i in operators if i > last_flag and not "".join(words[i + 1 : i + 2])[:1].isdigit()
    )
    return min(end, next(ends, end))
