"""The tokeniser of `access.format`."""

import re
from dataclasses import dataclass

NAMED_FORMATS = ("combined", "json")

_TOKEN = re.compile(r"%(?:\{([^}]*)\})?(.?)|[^%]+", re.DOTALL)
_PLAIN = "flmnpPqQrRsu"
_NAMED = "eo"  # the argument names a request variable or a response header
_TIMES = "tT"  # the argument is for strftime
_UNITS = {
    "C": ("total", "user", "system"),
    "d": ("seconds", "milliseconds", "milli", "miliseconds", "mili", "microseconds", "micro"),
    "M": ("bytes", "kilobytes", "kilo", "megabytes", "mega"),
}


@dataclass(frozen=True)
class Placeholder:
    letter: str
    argument: str = ""


def parse_access_format(text: str) -> list[str | Placeholder]:
    """Split a format into literal text and placeholders, or raise ValueError.

    Units come out in lower case, and `%%` as part of the text around it.
    """
    parts: list[str | Placeholder] = []
    for token in _TOKEN.finditer(text):
        argument, letter = token.groups()
        if letter is not None and token[0] != "%%":
            parts.append(_placeholder(letter, argument or "", token[0]))
            continue
        literal = token[0].replace("%%", "%")
        if parts and isinstance(parts[-1], str):
            parts[-1] += literal
        else:
            parts.append(literal)
    return parts


def _placeholder(letter: str, argument: str, typed: str) -> Placeholder:
    if letter == "{":
        raise ValueError("'%{' has no closing '}'")
    if not letter or letter not in _PLAIN + _NAMED + _TIMES + "".join(_UNITS):
        raise ValueError(f"unknown placeholder {typed!r}; write %% for a percent sign")
    if letter in _PLAIN and argument:
        raise ValueError(f"%{letter} takes no argument, but has one in {typed!r}")
    if letter in _NAMED and not argument:
        raise ValueError(f"%{letter} needs a name, as in %{{NAME}}{letter}")
    if letter in _UNITS and argument:
        argument = argument.lower()
        if argument not in _UNITS[letter]:
            raise ValueError(f"unknown unit in {typed!r}; use {', '.join(_UNITS[letter])}")
    return Placeholder(letter, argument)
