"""The kinds of value that directives take: how each is read from text and shown again."""

import ipaddress
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from fpm.config.access_format import NAMED_FORMATS, parse_access_format

YES_WORDS = ("yes", "true", "on", "1")
NO_WORDS = ("no", "false", "off", "none", "0", "")

_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1, "ms": 0.001}
_BYTES = {"G": 1 << 30, "M": 1 << 20, "K": 1 << 10, "": 1}
_LARGEST_INT = 2**31 - 1
_LONGEST_TIME = 3650 * 86400
_NUMBER = r"([0-9]{1,15}(?:\.[0-9]{1,9})?) *"


@dataclass(frozen=True)
class Kind:
    """`parse` raises ValueError with the cause. In a list or a map, all three take one item."""

    name: str
    parse: Callable[[str], Any]
    show: Callable[[Any], str] = str
    anchor: Callable[[Any, str], Any] | None = None  # makes a path absolute, given a folder
    shape: Literal["single", "list", "comma list", "map"] = "single"


def expected(what: str, text: str) -> ValueError:
    return ValueError(f"expected {what}, not {text!r}")


def absolute(path: str, folder: str) -> str:
    """Leaves symlinks alone, so that each reload follows them anew."""
    joined = os.path.join(folder, path)
    # Tidying `link/..` away would name another folder than the kernel finds.
    return joined if ".." in joined.split("/") else os.path.normpath(joined)


def integer(least: int = 0, most: int = _LARGEST_INT) -> Kind:
    span = f"of {least} or more" if most == _LARGEST_INT else f"from {least} to {most}"

    def parse(text: str) -> int:
        if not re.fullmatch(r"[-+]?[0-9]{1,18}", text) or int(text) < least:
            raise expected(f"a whole number {span}", text)
        if int(text) > most:
            raise expected(f"a whole number from {least} to {most}", text)
        return int(text)

    return Kind("number", parse)


def choice(*words: str, aliases: Mapping[str, str] | None = None) -> Kind:
    meanings = {word: word for word in words} | dict(aliases or {})

    def parse(text: str) -> str:
        if text.lower() not in meanings:
            raise expected(f"{', '.join(words[:-1])} or {words[-1]}", text)
        return meanings[text.lower()]

    return Kind(", ".join(words), parse)


def auto_or(yes: str, no: str) -> Kind:
    """A switch with a third position, which takes every spelling of yes and no."""
    aliases = dict.fromkeys(YES_WORDS, yes) | dict.fromkeys(filter(None, NO_WORDS), no)
    return choice("auto", yes, no, aliases=aliases)


def matching(name: str, pattern: str, what: str) -> Kind:
    def parse(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise expected(what, text)
        return text

    return Kind(name, parse)


def list_of(kind: Kind, *, commas: bool = False) -> Kind:
    return Kind(kind.name, kind.parse, kind.show, kind.anchor, "comma list" if commas else "list")


def networks(*words: str) -> Kind:
    """Addresses and CIDR networks, which `ipaddress.ip_network` accepts, and the given words."""

    def parse(text: str) -> str:
        if text.lower() in words:
            return text.lower()
        try:
            ipaddress.ip_network(text)
        except ValueError:
            others = "".join(f" or {word}" for word in words)
            raise expected(f"an IP address or a network like 10.0.0.0/8{others}", text) from None
        return text

    return Kind("network", parse, shape="comma list")


def _parse_switch(text: str) -> bool:
    if text.lower() not in YES_WORDS + NO_WORDS:
        raise expected("yes or no", text)
    return text.lower() in YES_WORDS


def _parse_time(text: str) -> float:
    match = re.fullmatch(_NUMBER + "(ms|[smhd]|)", text.lower())
    if not match:
        raise expected("a time such as 500ms, 30s, 10m, 2h or 1d", text)
    amount, unit = float(match[1]), match[2] or "s"
    seconds = round(amount * _SECONDS[unit], 9)
    if seconds > _LONGEST_TIME:
        raise expected("a time of at most 3650d", text)
    return seconds


def _show_time(seconds: float) -> str:
    if not seconds:
        return "0"
    for unit in ("d", "h", "m", "s"):
        if seconds % _SECONDS[unit] == 0:
            return f"{int(seconds // _SECONDS[unit])}{unit}"
    return f"{seconds * 1000:f}".rstrip("0").rstrip(".") + "ms"


def _parse_size(text: str) -> int:
    match = re.fullmatch(_NUMBER + "(?:([KMG])(?:I?B)?|B?)", text.upper())
    if not match or ("." in match[1] and not match[2]):
        raise expected("a size such as 4096, 64K, 16M or 1G", text)
    size = int(float(match[1]) * _BYTES[match[2] or ""])
    if size > 1 << 50:
        raise expected("a size of at most 1048576G", text)
    return size


def _show_size(size: int) -> str:
    unit = next(unit for unit, factor in _BYTES.items() if size % factor == 0)
    return f"{size // _BYTES[unit]}{unit}" if size else "0"


def _parse_mode(text: str) -> int:
    if not re.fullmatch(r"0?[0-7]{1,3}", text):
        raise expected("an octal mode such as 0660", text)
    return int(text, 8)


def _parse_rlimit(text: str) -> int | None:
    if text.lower() in ("unlimited", "-1"):
        return -1
    if not re.fullmatch(r"[0-9]{1,18}", text):
        raise expected("a whole number or unlimited", text)
    return int(text)


def _parse_token(text: str) -> str:
    if not re.fullmatch(r"[!-~]+", text):
        raise ValueError("expected printable ASCII with no spaces")  # It may be a secret.
    return text


def _anchor_log(target: str, folder: str) -> str:
    return target if target == "syslog" else absolute(target, folder)


def _parse_root_path(text: str) -> str:
    if not re.fullmatch(r"/[^?#\x00-\x1f]*", text):
        raise expected("a URL path such as /shop", text)
    return text.rstrip("/")


def _parse_access_format(text: str) -> str:
    if text.lower() in NAMED_FORMATS:
        return text.lower()
    if "%" not in text:
        raise expected("combined, json or a format with % placeholders", text)
    parse_access_format(text)
    return text


TOKEN = Kind("text", _parse_token)
SWITCH = Kind("yes, no", _parse_switch, lambda on: "yes" if on else "no")
TIME = Kind("time", _parse_time, _show_time)
SIZE = Kind("size", _parse_size, _show_size)
MODE = Kind("mode", _parse_mode, "{:04o}".format)
RLIMIT = Kind("number", _parse_rlimit, lambda limit: "unlimited" if limit < 0 else str(limit))
# php-fpm reads `rlimit_files = 0` as "leave it alone", and its sample files say so.
FILES_RLIMIT = Kind("number", lambda text: _parse_rlimit(text) or None, RLIMIT.show)
PRIORITY = integer(-19, 20)
PATH = Kind("path", str, anchor=absolute)
LOG = Kind("path", lambda text: "/dev/stdout" if text == "-" else text, anchor=_anchor_log)
ROOT_PATH = Kind("URL path", _parse_root_path)
ACCESS_FORMAT = Kind("format", _parse_access_format)
ACCOUNT = matching("name", r"[^\s:,/]+", "a name or a number")
HOOK = matching("module:function", r"[\w.]+:[\w.]+", "module:function")
PAGE = matching("URL path", r"/[A-Za-z0-9/_.~-]+", "a path such as /status, of A-Z a-z 0-9 /_-.~")
