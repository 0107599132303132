"""Splits a saved command line into its launcher, script and flags, without running a shell."""

import re
import shlex
from dataclasses import dataclass

from stagewatch.errors import StagewatchError

from ..problems import shown
from .placeholders import refuse_unfilled, variables_in

MAX_CHARACTERS = 2**18

_TOKEN = re.compile(
    r"""(?P<comment>\#[^\n]*)
      | (?P<operator>\d?>>?&?|[<|&;]+|\n)
      | (?P<word>(?:'[^']*'|"(?:\\.|[^"\\])*+"|\\.|[^\s'"\\<>|&;])++)
      | (?P<stray>\S)""",
    re.VERBOSE | re.DOTALL,
)
_FLAG = re.compile(r"--?[A-Za-z][\w-]*(=.*)?", re.ASCII | re.DOTALL)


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


def parse_command(text: str) -> Command:
    if len(text) > MAX_CHARACTERS:
        raise StagewatchError("the command is over the limit of 256 KiB; is it the right file?")
    text = re.sub(r"(?m)^```.*$", "", text.replace("\r\n", "\n"))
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
        after=[word for word in words[end:] if word != "\n"],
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
    refuse_unfilled("the command", variables_in(code))
    words: list[str] = []
    for token in _TOKEN.finditer(code):
        if token["stray"]:
            rest = code[token.start() :]
            raise StagewatchError(f"the command has a quote that is never closed: {shown(rest)}")
        if token["operator"]:
            words.append(_Operator(token[0]))
            continue
        (word,) = shlex.split(token[0]) if re.search(r"""['"\\]""", token[0]) else (token[0],)
        # `srun bash -c "python pretrain_gpt.py ..."` holds the command in one word.
        words += _split(word, True) if not quoted and re.search(r"\.py\s", word) else [word]
    return words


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
