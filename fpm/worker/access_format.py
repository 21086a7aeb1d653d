"""A finished request as a line of the access log."""

import base64
import json
import os
import re
import resource
import time
from collections.abc import Callable
from functools import lru_cache

from fpm.config.access_format import Placeholder, parse_access_format
from fpm.config.settings import PoolSettings
from fpm.gateway.exchange import Exchange
from fpm.wire.request import Request

# Takes the exchange, its status and its duration in seconds.
Field = Callable[[Exchange, int, float], str]

_MAX_URL = 2048
_MAX_HEADER = 512
_UNSAFE = re.compile(r'[^\x20-\x7e]|["\\]')
_PHP_TIME = "%d/%b/%Y:%H:%M:%S %z"


def compile_format(settings: PoolSettings) -> Field:
    if settings.access_format == "combined":
        return _combined
    if settings.access_format == "json":
        return _json_format(settings.name)
    parts = parse_access_format(settings.access_format)
    template = "".join("%s" if isinstance(p, Placeholder) else p.replace("%", "%%") for p in parts)
    fields = [_field(part, settings) for part in parts if isinstance(part, Placeholder)]
    return lambda *entry: template % tuple([field(*entry) for field in fields])


def measures_cpu(settings: PoolSettings) -> bool:
    """If so, a line must be made before the next request runs."""
    parts = parse_access_format(settings.access_format) if settings.access_log else []
    return any(isinstance(part, Placeholder) and part.letter == "C" for part in parts)


def _escape(text: str) -> str:
    """Write as \\xNN each byte that could end a field or a line."""
    if text.isascii() and text.isprintable() and '"' not in text and "\\" not in text:
        return text
    return _UNSAFE.sub(lambda match: f"\\x{ord(match[0]):02X}", text)


def _header(request: Request, name: str) -> str:
    return (request.header(name) or "")[:_MAX_HEADER]


def _user(request: Request) -> str:
    """The name that the client gave for Basic authentication, which nobody here has checked."""
    if "authorization" not in request.layout.positions:
        return ""
    scheme, _, credentials = _header(request, "authorization").partition(" ")
    try:
        name, colon, _ = base64.b64decode(credentials).decode("latin-1").partition(":")
    except ValueError:
        return ""
    return _escape(name).replace(" ", "\\x20") if scheme.lower() == "basic" and colon else ""


@lru_cache(maxsize=16)
def _clock(second: int, pattern: str) -> str:
    return time.strftime(pattern, time.localtime(second))


def _combined(exchange: Exchange, status: int, seconds: float) -> str:
    request = exchange.request
    return (
        f"{_escape(request.origin.client_host) or '-'} - {_user(request) or '-'} "
        f"[{_clock(int(time.time() - seconds), _PHP_TIME)}] "
        f'"{_escape(f"{request.method} {request.target[:_MAX_URL]} {request.version}")}" '
        f"{status} {exchange.sent} "
        f'"{_escape(_header(request, "referer")) or "-"}" '
        f'"{_escape(_header(request, "user-agent")) or "-"}"'
    )


def _json_format(pool: str) -> Field:
    pid = os.getpid()

    def line(exchange: Exchange, status: int, seconds: float) -> str:
        request = exchange.request
        texts = {
            "client": request.origin.client_host,
            "method": request.method,
            "uri": request.target[:_MAX_URL],
            "protocol": request.version,
            "host": _header(request, "host"),
            "referer": _header(request, "referer"),
            "user_agent": _header(request, "user-agent"),
        }
        entry = {"ts": round(time.time() - seconds, 3), "pool": pool, "pid": pid, **texts}
        entry |= {"status": status, "bytes": exchange.sent, "seconds": round(seconds, 6)}
        text = json.dumps(entry)
        if len(text) > 4000:  # a line that was cut would no longer be JSON
            text = json.dumps(entry | {key: value[:80] for key, value in texts.items()})
        return text

    return line


def _field(placeholder: Placeholder, settings: PoolSettings) -> Field:
    argument = placeholder.argument
    of_request: dict[str, Callable[[Request], str]] = {
        "e": lambda request: _variable(request, argument) or "-",
        "f": lambda request: _variable(request, "SCRIPT_FILENAME") or settings.app,
        "l": lambda request: str(request.length),
        "m": lambda request: request.method,
        "q": lambda request: request.query[:_MAX_URL],
        "Q": lambda request: "?" if request.query else "",
        "r": lambda request: (request.mount + request.path)[:_MAX_URL],
        "R": lambda request: request.origin.client_host or "-",
    }
    if read := of_request.get(placeholder.letter):
        return lambda exchange, status, seconds: _escape(read(exchange.request))
    constants = {"n": settings.name, "p": str(os.getpid()), "P": str(os.getppid())}
    if constant := constants.get(placeholder.letter):
        return lambda *_: constant
    pattern = argument or _PHP_TIME
    others: dict[str, Field] = {
        "C": _cpu_share(argument),
        "d": lambda exchange, status, seconds: _duration(seconds, argument),
        "M": lambda *_: _peak_memory(argument),
        "o": lambda exchange, *_: _response_header(exchange, argument),
        "s": lambda exchange, status, seconds: str(status),
        "t": lambda exchange, status, seconds: _clock(int(time.time() - seconds), pattern),
        "T": lambda *_: _clock(int(time.time()), pattern),
        "u": lambda exchange, *_: _user(exchange.request),
    }
    return others[placeholder.letter]


def _variable(request: Request, key: str) -> str:
    variables = {
        "REQUEST_METHOD": request.method,
        "REQUEST_URI": request.target,
        "QUERY_STRING": request.query,
        "SERVER_PROTOCOL": request.version,
        "REMOTE_ADDR": request.origin.client_host,
    }
    if key not in variables:
        variables |= request.layout.constants
        request.layout.fill(variables, request.values)
    return variables.get(key, "")[:_MAX_URL]


def _response_header(exchange: Exchange, name: str) -> str:
    value = exchange.head.header(name.lower().encode()) if exchange.head else None
    return _escape(value[:_MAX_HEADER].decode("latin-1")) if value else "-"


def _duration(seconds: float, unit: str) -> str:
    if unit.startswith("micro"):
        return str(round(seconds * 1e6))
    return f"{seconds * 1000 if unit.startswith('mil') else seconds:.3f}"


def _peak_memory(unit: str) -> str:
    kilobytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return str({"kilo": kilobytes, "mega": kilobytes >> 10}.get(unit[:4], kilobytes << 10))


def _cpu_share(kind: str) -> Field:
    """The worker's CPU time since its last line, as a percentage of this request's duration."""

    def used() -> float:
        usage = resource.getrusage(resource.RUSAGE_SELF)
        return usage.ru_utime * (kind != "system") + usage.ru_stime * (kind != "user")

    before = used()

    def field(exchange: Exchange, status: int, seconds: float) -> str:
        nonlocal before
        spent, before = used() - before, used()
        return f"{min(spent / seconds, 1) * 100 if seconds else 0:.2f}"

    return field
