"""What is secret: a value by its name, and a part of a text by its form or by what precedes it.

A *setting* is a variable, an argument or a shell line, where a name such as `TOKEN` is reason
enough. Logs and source code also speak of a model's tokens and a dict's keys, so there the value
must look the part too. Every pattern takes time in proportion to the text.
"""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Literal

Span = tuple[int, int]
_Secrecy = Literal["always", "unless_path", "unless_plain", "if_random", "never"]

BETWEEN_ARGUMENTS = "\x1f"
"""Joins a command's arguments into one text. To `\\s`, it is a space."""

_HINT = re.compile(
    "token(?!s|iz)|key|secret|pass|pwd|auth|credential|cookie|webhook|dsn|pat(?![a-z])"
)
_ABOUT_A_SECRET = (
    r"^(use|no|has|with|enable|disable|require)_|(tokens?|keys)_ids?$"
    r"|_(path|file|dir|name|env|var|type|len|length|size|count|limit|error|stdin|helper)$"
)
_OF_A_MODEL = (
    r"(^|_)(eos|bos|eod|eot|pad|unk|mask|sep|cls|special|start|end|stop|image|placeholder|instance"
    r"|max|min|num|per|first|last|next)_?token|(^|_)(forward|backward|first|second|multi)_pass"
    r"|(^|_)(sort|text|label|input|output|target|source|prompt|response|content|column|json|metric"
    r"|cache|group|partition|primary|foreign|index|dataset|split|public|pub|query|loss|eval)_?key"
)
_ISSUER = "api|access|auth|private|secret|session|refresh|bearer|hf|hub|wandb|github|ssh|license"
_NAMES: list[tuple[str, _Secrecy, _Secrecy]] = [
    # A name in snake case; how secret its value is in a setting, and in other text.
    (_ABOUT_A_SECRET, "never", "never"),
    (r"passw(or)?d|passphrase", "always", "always"),
    (r"(secret|credential|cookie|webhook)s?(?![a-z])", "unless_path", "unless_path"),
    (rf"({_ISSUER})_?(key|token)(?![a-z])|authorization$", "unless_path", "unless_path"),
    (_OF_A_MODEL, "never", "never"),
    (r"^(pass|pat|auth)$", "unless_path", "if_random"),
    (r"(token|_pass|_pwd|_pat|_auth|(^|_)dsn)_?\d*$", "unless_path", "unless_plain"),
    (r"^key$", "unless_plain", "if_random"),
    (r"^(token|key)_", "if_random", "if_random"),
    (r"(token|key)(?![a-z])", "unless_plain", "unless_plain"),
]

_STAND_IN = re.compile(
    r"(?i:true|false|none|null|yes|no|[01]?)|\*+|\.\.\.|%s|<[\w|/ -]{1,24}>|\[[A-Za-z]+\]"
    r"|\$[A-Z_][A-Z\d_]*|\$[a-z_]{0,40}(token|key|pass|secret)[a-z_]*|\$\{\w+(:?[?-]|:?\?.*)?\}?"
    r"|(\$\(|`).*|\{++[\w.()\[\]]*+\}++",
    re.DOTALL,
)
_PATH = re.compile(r"(~|\.{1,2}|\$\{?\w+\}?)?/[\w./-]*")
_PART = re.compile(r"[A-Za-z\d]+")
_WORD = re.compile(r"\d*+[A-Za-z]{0,14}+\d{0,2}|[A-Za-z]{1,2}\d+")
_NUMBER = re.compile(r"-?\d{1,8}(\.\d+)?(e-?\d+)?")


def is_secret(name: str, value: str, *, setting: bool = True) -> bool:
    """Whether the name makes all of the value secret."""
    secrecy = _secrecy(name[-100:], setting)
    if secrecy == "never" or _STAND_IN.fullmatch(value):
        return False
    if secrecy == "always":
        return True
    if _PATH.fullmatch(value):
        return _is_random(value) and "." not in value
    if secrecy == "unless_path":
        return not _NUMBER.fullmatch(value) or "token" not in name.lower()
    return _is_random(value) if secrecy == "if_random" else not _is_plain(value)


@lru_cache(4096)
def _secrecy(name: str, setting: bool) -> _Secrecy:
    snake = re.sub(r"[\W_]+|(?<=[a-z])(?=[A-Z])", "_", name).strip("_").lower()
    for pattern, in_setting, in_text in _NAMES:
        if re.search(pattern, snake):
            return in_setting if setting or (name.isupper() and "_" in name) else in_text
    return "never"


def _is_plain(value: str) -> bool:
    """Such as `reduce`, `val/top1`, `model.layers.0.weight` and `data/shard-0001.tar`."""
    if len(value) < 8 or not value.isascii() or _NUMBER.fullmatch(value):
        return True
    words = all(map(_WORD.fullmatch, _PART.findall(value)))
    dashed = "-" in value and "/" not in value and "." not in value
    return words and not dashed and not value.startswith("hf_")


def _is_random(value: str) -> bool:
    return any(len(part) >= 12 and not _WORD.fullmatch(part) for part in _PART.findall(value))


def find_secrets(text: str, *, setting: bool = False) -> Iterator[Span]:
    """They may overlap, and are in no order."""
    lower = text.lower()
    if _HINT.search(lower):
        yield from _named(text, setting)
    for marks, pattern in _FORMS:
        if any(map(lower.__contains__, marks)):
            for match in pattern.finditer(text):
                if not _STAND_IN.fullmatch(match["secret"]):
                    yield match.span("secret")


# Beware of a possessive repeat of a group: Python 3.11.2 keeps part of a try that fails.

# Between the words of a command: as typed, as a list that Python prints, or joined by us.
_GAP = r"""(?:["'], ?|(?:[ \t\x1f]|\\\n)++)"""
_ARGUMENT = r"""["']?(?P<secret>(?<=')[^'\n]++|(?<=")[^"\n]++|[^\s"'-][^\s"';]*+)"""
_TOKEN = (
    r"(?:hf|gh[pousr]|gsk)_(?=[a-z]*+[A-Z\d]|[a-z]{24})[A-Za-z\d]{16,}|(?:AKIA|ASIA)[A-Z\d]{16}\b"
    r"|(?:sk|glpat|xox[abpr])-(?=[a-z_-]{0,40}+[A-Z\d])[\w-]{20,}|(?:github_pat|wandb_v1)_\w{20,}"
    r"|AIza[\w-]{35}|sw_[\w-]{43}(?![\w-])|eyJ[\w-]{8,}+\.[\w-]{8,}+\.[\w-]*"
)
_IN_URL = r"""(?:(?!://)[^\s"])"""
_FORMS = [
    (marks.split(), re.compile(pattern))
    for marks, pattern in {
        # Marks in lower case, without one of which the pattern is not worth trying.
        "hf_ ghp_ gho_ ghu_ ghs_ ghr_ gsk_ akia asia sk- glpat- xox github_pat_ wandb_v1_ aiza "
        "sw_ eyj": rf"(?<![\w-])(?P<secret>{_TOKEN})",
        "-----begin": r"PRIVATE KEY-----\s*+(?P<secret>(?:[A-Za-z\d+/=]{16}[A-Za-z\d+/=]*+"
        r"(?:\s|\\n)*+)++[A-Za-z\d+/=]*+)",
        # A password ends at the last @, or at one before a host with a dot. It is not a port.
        "://": rf"""://(?!git@)[^\s:/\["]*+:(?!\d{{2,5}}[/',?])(?P<secret>{_IN_URL}+?)"""
        r"""@(?=[\w-]++\.[\w.-]++[:/]|[^@\s"]*+(?!@))""",
        "@": r"://(?P<secret>(?=[A-Za-z_-]*+\d)[\w-]{20,}+)(?::[\w-]*+)?@",
        "sig": r"(?i)[?&](?:sig|(?:x-\w++-)?signature)=(?P<secret>[\w%+/=~.-]++)",
        "hooks": r"(?:hooks\.slack\.com/\w++|discord(?:app)?\.com/api/webhooks)/"
        r"(?P<secret>[\w/-]++)",
        ";pwd=": r"(?i);pwd=(?P<secret>[^\s;\"']++)",
        "bearer": rf"\bBearer{_GAP}[\"']?(?P<secret>(?![a-z]++(?![\w-]))[\w.~+/=-]++)",
        "-u": rf"""(?<![\w-])(?:-u|--user|--proxy-user)(?:=|{_GAP})?["']?[\w.@$+{{}}-]{{0,200}}+:"""
        r"""(?!//|\d{1,5}\b)(?P<secret>[^\s"']++)""",
        "auth": r"""(?:auth=|Auth)\(["'][^"'\n]*+["'], ?(?=["'])""" + _ARGUMENT,
        "wandb": rf"""\bwandb{_GAP}["']?login(?>(?:{_GAP}["']?--\w++)*){_GAP}"""
        r"""(?=["']?\S{8})(?![a-z]{1,12}\b(?!-))""" + _ARGUMENT,
        "sshpass login mysql": rf"\b(?:sshpass|login|mysql)\b(?:{_GAP}[^\s,]{{1,200}}?){{0,6}}?"
        rf"""{_GAP}["']?-p{_GAP}?{_ARGUMENT}""",
        "--password-stdin": rf"\becho{_GAP}{_ARGUMENT}" + r"""["']? ?\|[^|\n]*?--password-stdin""",
        "aws_secret": rf"""\baws_secret_access_key{_GAP}["']?(?P<secret>[\w/+-]{{16,}})""",
    }.items()
]

# `NAME=`, `"name": `, `os.environ["NAME"] = `, `name: str = ` or `--name `.
_NAME = re.compile(
    r"""(?<![\w.-])(?P<name>[\w.-]++)(?:(?:\\?["']\]?)?(?P<sign>(?:: \w++ | )?=(?!=) ?|:(?!//) ?)"""
    rf"""|{_GAP}(?!["']?--))(?:[bf$](?=["']))?(?P<scheme>["']?(?:Bearer|Basic|[Tt]oken) )?"""
)
_NESTED = re.compile(r"""[(\[{]["'\s\\]""")
_CODE = re.compile(r"[A-Za-z_][A-Za-z_.]*+[(\[]|(?<= = )[\w.]++[(\[]|[(\[{]")
_IDENTIFIER = re.compile(r"[A-Za-z_.]+")
_REST_OF_ARGUMENT = re.compile(r"[^\x1f]*")


def _value_pattern(ends: str) -> re.Pattern[str]:
    # A quote that a space or a bracket follows closes some earlier text.
    opens = r"""(?![),\]}:]*+(?:\s|$)|,["'])"""
    quoted = (
        rf"""\\"{opens}[^"\n\x1f]*+"?|"{opens}(?:\\.|[^"\\{ends}])*+"?|'{opens}[^'{ends}]*+'?"""
    )
    bare = (
        r"""\[\w++\]|\{[^{}\s"']*+\}|[^\s"'\\;|,&)\]}]|\\[^"\n]"""
        r"""|(?!&&)[,&)\]}]++(?=[^\s"'\\;|])(?![\w.-]++=)"""  # Punctuation within a password.
    )
    return re.compile(rf"(?:{quoted})(?:{quoted}|\\'|[\w$])*|(?:{quoted}|{bare})+")


_VALUE = {True: _value_pattern(r"\x1f"), False: _value_pattern(r"\n\x1f")}
_QUOTED = re.compile(r"""(\\?["'])(.*?)\1?""", re.DOTALL)


def _named(text: str, setting: bool) -> Iterator[Span]:
    done = 0
    for named in _NAME.finditer(text):
        name, start = named["name"], named.end()
        if not (named["sign"] or name[0] == "-") or named.start() < done:
            continue
        if _secrecy(name[-100:], setting) == "never":
            continue
        if (_NESTED if setting else _CODE).match(text, start):
            continue
        if not (found := _value_after(named, text, setting)):
            continue
        done, value = found[1], text[slice(*found)]
        if quoted := _QUOTED.fullmatch(value):
            found, value = (start + quoted.start(2), start + quoted.end(2)), quoted[2]
        elif not (setting or named["scheme"]) and _IDENTIFIER.fullmatch(value):
            # `password=password)`, `key = args.key` and `password: required` give nothing away.
            in_code = named["sign"] != "=" or "." in value or text[done : done + 1] in (",", ")")
            if in_code and not _is_random(value):
                continue
        if is_secret(name, value, setting=setting):
            yield found


def _value_after(named: re.Match[str], text: str, setting: bool) -> Span | None:
    start, before = named.end(), text[max(named.start() - 8, 0) : named.start()]
    whole = before.endswith("\x1f") and not re.search(r"\x1f-\w?c\x1f$", before)
    if text[start - 1] == "\x1f" or (whole and named["sign"] == "="):
        match = _REST_OF_ARGUMENT.match(text, start)
    elif before in ('export "', "export '"):
        match = re.compile(rf"(?:\\.|[^\\{before[-1]}])*+").match(text, start)
    else:
        match = _VALUE[setting].match(text, start)
    return match and match.span()
