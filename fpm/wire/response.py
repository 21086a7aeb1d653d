"""A response's status and headers, checked and rendered."""

import re
from collections.abc import Iterable
from functools import lru_cache
from http import HTTPStatus

from msgspec import Struct
from msgspec.structs import replace

from fpm.wire.errors import BadResponse

UNKNOWN_LENGTH = -1
NO_BODY = -2  # the status forbids one

_TOKEN = re.compile(rb"[!#$%&'*+.^_`|~0-9A-Za-z-]+")
_STATUS = re.compile(rb"[1-5][0-9][0-9] .*", re.DOTALL)
_CONTROL_BYTES = bytes([*range(0x09), *range(0x0A, 0x20), 0x7F])
_STATUS_LINES = {status.value: f"{status.value} {status.phrase}".encode() for status in HTTPStatus}

# The wire protocol decides on framing and on keeping the connection.
_CONNECTION_HEADERS = frozenset({b"connection", b"keep-alive", b"transfer-encoding"})
_NOTED_HEADERS = _CONNECTION_HEADERS | {b"content-length", b"date"}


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


def build_head(status: bytes, headers: Iterable[tuple[bytes, bytes]]) -> ResponseHead:
    code = _code(status)
    lines = [status]
    length = UNKNOWN_LENGTH
    closes = has_date = False
    for name, value in headers:
        if noted := _noted_name(name):
            if noted == b"content-length":
                repeated = length != UNKNOWN_LENGTH
                length = _length(value, length)
                if repeated or code == 204:
                    continue
            elif noted == b"date":
                has_date = True
            else:
                closes = closes or (noted == b"connection" and b"close" in value.lower())
                continue
        lines.append(b"%b: %b" % (name, value))
    lines.append(b"")
    text = b"\r\n".join(lines)
    # The only control bytes are then the line ends that were just added.
    if len(text) - len(text.translate(None, _CONTROL_BYTES)) != 2 * (len(lines) - 1):
        line = next(line for line in lines if line != line.translate(None, _CONTROL_BYTES))
        raise BadResponse(f"the response holds a control character: {line!r}")
    return ResponseHead(code, text, NO_BODY if code in (204, 304) else length, closes, has_date)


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


@lru_cache(maxsize=128)
def _code(status: bytes) -> int:
    if not _STATUS.fullmatch(status) or status.startswith(b"1"):
        raise BadResponse(f"the status must be like '200 OK', from 200 to 599: {status!r}")
    return int(status[:3])


@lru_cache(maxsize=512)
def _noted_name(name: bytes) -> bytes | None:
    if not _TOKEN.fullmatch(name):
        raise BadResponse(f"not a valid header name: {name!r}")
    return name.lower() if name.lower() in _NOTED_HEADERS else None


def _length(value: bytes, earlier: int) -> int:
    if not value.strip().isdigit() or earlier not in (UNKNOWN_LENGTH, int(value)):
        raise BadResponse(f"Content-Length must be one number: {value!r}")
    return int(value)
