"""A response's status and headers, checked and rendered."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import lru_cache
from http import HTTPStatus
from typing import Any, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from fpm.wire.errors import BadResponse

UNKNOWN_LENGTH = -1
NO_BODY = -2  # the status forbids one

_TOKEN = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+")
_STATUS = re.compile(r"[2-5][0-9][0-9](?: .*)?", re.DOTALL)
_CONTROL_BYTES = bytes([*range(0x09), *range(0x0A, 0x20), 0x7F])
_STATUS_LINES = {status.value: f"{status.value} {status.phrase}".encode() for status in HTTPStatus}

# The wire protocol decides on framing and on keeping the connection.
_CONNECTION_HEADERS = ("connection", "keep-alive", "transfer-encoding")


class ResponseHead(Struct, frozen=True, gc=False):
    code: int
    text: bytes  # "200 OK" and the headers, each with its CRLF
    length: int  # of the body, or UNKNOWN_LENGTH or NO_BODY
    closes: bool
    has_date: bool

    def with_length(self, length: int) -> "ResponseHead":
        return replace(self, text=b"%bContent-Length: %d\r\n" % (self.text, length), length=length)

    def header(self, name: bytes) -> bytes | None:
        """The first value of a header, given its name in lower case."""
        start = self.text.lower().find(b"\r\n%b: " % name)
        return None if start < 0 else self.text[start + len(name) + 4 :].partition(b"\r\n")[0]


class _Plan(NamedTuple):
    """What follows from the names of a response's headers. Numbers are positions among them."""

    lengths: list[int]
    connections: list[int]
    dropped: frozenset[int]
    has_date: bool


def build_head(status: str | bytes, headers: Sequence[tuple[Any, Any]]) -> ResponseHead:
    """Takes WSGI's strings or ASGI's bytes. Raises BadResponse."""
    try:
        code, status = _checked_status(status)
        lengths, connections, dropped, has_date = _plan(*[name for name, _ in headers])
        length = UNKNOWN_LENGTH
        for at in lengths:
            length = _length(headers[at][1], length)
        closes = False
        for at in connections:
            closes = closes or "close" in _text(headers[at][1]).lower()
        if code == 204:
            dropped = dropped.union(lengths)
        if dropped:
            headers = [header for at, header in enumerate(headers) if at not in dropped]
        if isinstance(status, str):
            text = "\r\n".join([status, *map(": ".join, headers), ""]).encode("latin-1")
        else:
            text = b"\r\n".join([status, *map(b": ".join, headers), b""])
    except BadResponse:
        raise
    except (TypeError, ValueError, AttributeError):
        kind = "bytes" if isinstance(status, bytes) else "strings within Latin-1"
        raise BadResponse(
            f"the status and headers must be {kind}: {status!r}, {headers!r}"
        ) from None
    # The only control bytes are then the line ends that were just added.
    if len(text) - len(text.translate(None, _CONTROL_BYTES)) != 2 * len(headers) + 2:
        raise BadResponse(f"the response holds a control character: {status!r}, {headers!r}")
    head = ResponseHead(code, text, NO_BODY if code in (204, 304) else length, closes, has_date)
    return _unbuffered_if_events(head) if length == UNKNOWN_LENGTH else head


def _unbuffered_if_events(head: ResponseHead) -> ResponseHead:
    """Unless it is told not to, nginx holds server-sent events until its buffer is full."""
    text = head.text.lower()
    if b"\ncontent-type: text/event-stream" in text and b"\nx-accel-buffering:" not in text:
        return replace(head, text=head.text + b"X-Accel-Buffering: no\r\n")
    return head


def status_line(code: int) -> bytes:
    return _STATUS_LINES.get(code) or b"%d " % code


def plain_page(
    code: int, reason: str = "", headers: Iterable[tuple[bytes, bytes]] = ()
) -> tuple[ResponseHead, bytes]:
    """A response of fpm's own."""
    status = status_line(code)
    body = status + (f": {reason}\n".encode() if reason else b"\n")
    fields = [(b"Content-Type", b"text/plain; charset=utf-8"), *headers]
    if code == 503:
        fields.append((b"Retry-After", b"1"))
    return build_head(status, fields).with_length(len(body)), body


def _text(value: str | bytes) -> str:
    return value if isinstance(value, str) else value.decode("latin-1")


@lru_cache(maxsize=128)
def _checked_status(status: Any) -> tuple[int, Any]:
    if not _STATUS.fullmatch(text := _text(status)):
        raise BadResponse(f"the status must be like '200 OK', from 200 to 599: {status!r}")
    code = int(text[:3])
    if len(text) == 3:
        return code, _text(status_line(code)) if isinstance(status, str) else status_line(code)
    return code, status


@lru_cache(maxsize=256)
def _plan(*names: str | bytes) -> _Plan:
    positions = defaultdict(list)
    for at, name in enumerate(names):
        if not _TOKEN.fullmatch(_text(name)):
            raise BadResponse(f"not a valid header name: {name!r}")
        positions[_text(name).lower()].append(at)
    lengths = positions["content-length"]
    dropped = frozenset(lengths[1:]).union(*(positions[name] for name in _CONNECTION_HEADERS))
    return _Plan(lengths, positions["connection"], dropped, "date" in positions)


def _length(value: str | bytes, earlier: int) -> int:
    if not value.strip().isdigit() or earlier not in (UNKNOWN_LENGTH, length := int(value)):
        raise BadResponse(f"Content-Length must be one number: {value!r}")
    return length
