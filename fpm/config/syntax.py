"""The syntax of one line of a pool file. Nothing here reads a file or knows a directive."""

import re
from collections.abc import Callable
from dataclasses import dataclass

Lookup = Callable[[str, str | None], str]  # (variable, the fallback after `:-`) -> its value

_KEY = re.compile(r"(?P<name>[\w.-]+)\s*(?:\[(?P<index>[^\[\]]*)\])?", re.ASCII)
_HEADER = re.compile(r"\[([^\]]*)\]\s*(?:[;#].*)?")
_VARIABLE = r"\$\{(?P<variable>[^}:]+)(?::-(?P<fallback>[^}]*))?\}"
_PIECE = re.compile(
    rf"""(?P<comment>;|(?<=\s)\#|^\#(?=\s|$))
    | "(?P<double>(?:[^"\\]|\\.)*)"
    | '(?P<single>[^']*)'
    | {_VARIABLE}
    | \$\{{ | \s+ | .""",
    re.VERBOSE,
)
_IN_DOUBLE_QUOTES = re.compile(rf"""\\(?P<escaped>["\\$])|{_VARIABLE}|\$\{{""")
# php-fpm copies a variable from the master with `env[X] = $Y`.
_COPIED_VARIABLE = re.compile(r"""^("?)\$(?!pool)(\w+)(?=\1\s*(?:;|\s#|$))""")


@dataclass(frozen=True)
class Header:
    name: str


@dataclass(frozen=True)
class Entry:
    name: str  # in lower case
    index: str | None  # "" for `name[]`, and "X" for `name[X]`
    text: str


def parse_line(line: str, lookup: Lookup) -> Header | Entry | None:
    """None for a blank line or a comment. Raises ValueError with the cause."""
    line = line.strip()
    if not line or line[0] in ";#":
        return None
    require_text(line)
    if line[0] == "[":
        return _parse_header(line, lookup)
    key, equals, raw = line.partition("=")
    if not equals:
        # The line is not quoted back, since it may be the rest of a secret.
        raise ValueError("expected 'directive = value' or '[section]', but the line has no '='")
    name, index = parse_key(key)
    raw = raw.strip()
    if name == "env":
        raw = _COPIED_VARIABLE.sub(r"\1${\2}", raw)
    return Entry(name, index, _parse_value(raw, lookup))


def parse_key(key: str) -> tuple[str, str | None]:
    match = _KEY.fullmatch(key.strip())
    if not match:
        raise ValueError(f"{key.strip()!r} is not the name of a directive")
    index = match["index"]
    return match["name"].lower(), index and index.strip().strip("\"'")


def require_text(text: str) -> None:
    """Surrogates stand for bytes that were not UTF-8, and UTF-16 is full of NULs."""
    if re.search("[\0\ud800-\udfff]", text):
        raise ValueError("this is not UTF-8 text")


def _parse_header(line: str, lookup: Lookup) -> Header:
    match = _HEADER.fullmatch(line)
    if not match:
        raise ValueError("expected a section such as [www] alone on its line")
    name = _parse_value(match[1].strip(), lookup)
    if not name or not name.isprintable() or "/" in name:
        raise ValueError(f"{name!r} cannot be the name of a pool")
    return Header(name)


def _parse_value(raw: str, lookup: Lookup) -> str:
    def expand(match: re.Match[str]) -> str:
        if match[0] == "${":
            raise ValueError("expected ${NAME} or ${NAME:-fallback}")
        return match.groupdict().get("escaped") or lookup(match["variable"], match["fallback"])

    value = gap = ""
    # After a space or a bracket, quotes are part of the text, as in `app = site:make("live")`.
    keep_quotes = False
    for piece in _PIECE.finditer(raw):
        text = piece[0]
        if piece["comment"]:
            break
        if text.isspace():
            gap, keep_quotes = text, True
            continue
        if piece["double"] is not None:
            text = _IN_DOUBLE_QUOTES.sub(expand, text if keep_quotes else piece["double"])
        elif piece["single"] is not None:
            text = text if keep_quotes else piece["single"]
        elif text.startswith("${"):
            text = expand(piece)
        elif text in "\"'" and not keep_quotes:
            raise ValueError(f"the quote {text} is not closed; a value cannot span lines")
        elif text == "(":
            keep_quotes = True
        value += gap + text
        gap = ""
    return value
