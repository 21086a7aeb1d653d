"""HTTP/1.0 and 1.1, framed as RFC 9112 says whichever parser reads the head."""

import re
from collections.abc import Callable
from functools import lru_cache
from math import inf
from time import time
from wsgiref.handlers import format_date_time

from fpm.config.settings import PoolSettings
from fpm.wire.base import Buffer, Wire
from fpm.wire.bodies import Chunked, Sized, declared_length
from fpm.wire.errors import Interjection, Refusal, head_too_large
from fpm.wire.forwarding import FORWARDED_FOR, FORWARDED_PROTO, Forwarding
from fpm.wire.head_parsers import PARSERS
from fpm.wire.layout import Layout, Layouts, cgi_key
from fpm.wire.paths import below, percent_decode
from fpm.wire.request import Origin, Request
from fpm.wire.response import UNKNOWN_LENGTH, ResponseHead
from fpm.wire.stencil import SIGHTINGS_TO_COMPILE, header_stencil

CONTINUE = b"HTTP/1.1 100 Continue\r\n\r\n"

_METHOD = rb"[!#$%&'*+.^_`|~0-9A-Z-]+"  # an app would take "head" for HEAD, and fpm would not
_REQUEST_LINE = re.compile(_METHOD + rb" [\x21-\x7e\x80-\xff]+ HTTP/(\d\.\d)")
_LINE_START = re.compile(_METHOD + rb"(?: |\Z)|\r\Z")
_BARE_LF = re.compile(rb"(?<!\r)\n")
_ABSOLUTE_TARGET = re.compile(r"https?://([^/?#@]+)([/?].*)?", re.IGNORECASE)
_HOST = re.compile(r"(?:\[[0-9A-Za-z:.%_~-]+\]|[0-9A-Za-z._~%!$&'()*+,;=-]*)(?::[0-9]*)?")
_LAYERED_CODING = re.compile(rb"\ntransfer-encoding:[^\r]*,[ \t]*chunked[ \t]*\r", re.IGNORECASE)


class _HeadLayout(Layout):
    def __init__(self, names: tuple[bytes, ...]) -> None:
        self.names = [name.decode("latin-1") for name in names]
        headers = [name.lower() for name in self.names]
        super().__init__([cgi_key(header) for header in headers], headers)
        hosts = self.positions.get("host", [])
        if len(hosts) > 1:
            raise Refusal(400, "the Host header is repeated")
        self.host = hosts[0] if hosts else None
        self.has_body = "content-length" in headers or "transfer-encoding" in headers
        self.connection = self.positions.get("connection", [])
        self.is_forwarded = FORWARDED_FOR in headers or FORWARDED_PROTO in headers


class Http(Wire):
    name = "http"

    def __init__(self, settings: PoolSettings, warn: Callable[[str], None]) -> None:
        super().__init__(settings)
        self._parse_fields = PARSERS[settings.http_parser]()
        self._layouts = Layouts(_HeadLayout, self.max_fields)
        self._forwarding = Forwarding(
            settings.trusted_proxies, settings.trusted_scheme_proxies, warn
        )
        self._expected = _HeadLayout(())
        # h11 is chosen in order to have it read every head.
        self._sightings_to_compile = inf if settings.http_parser == "h11" else SIGHTINGS_TO_COMPILE
        self._stencil_reach = min(self.max_head, 8192)  # so as not to decode a body
        self._valid_host = ""
        self._date = b""
        self._date_expires = 0.0

    def parse(self, data: bytes, origin: Origin, seen: int = 0) -> Request | None:
        layout = self._expected
        if not seen and (match := layout.stencil(data[: self._stencil_reach].decode("latin-1"))):
            head = data[: match.end()]
            method, target, version, *values = match.groups()
        elif 4 <= (size := data.find(b"\r\n\r\n", seen and max(seen - 3, 0)) + 4) <= self.max_head:
            head = data[:size]
            layout, (method, target, version), values = self._read_head(head)
        else:
            self._check_unfinished(data, seen)
            return None
        if layout.host is None:
            if version == "HTTP/1.1":
                raise self._fault(head)
        elif values[layout.host] != self._valid_host:
            self._valid_host = _checked_host(values[layout.host])
        if target[0] != "/":
            target = _origin_form(method, target, layout, values)

        script, _, query = target.partition("?")
        if "%" in script:
            script = percent_decode(script)
        root = self.root_path
        path = below(root, script) if root else script
        request = Request(
            self, head, head, method, target, version, script, root, path, query,
            origin, layout, values, version == "HTTP/1.1",
        )  # fmt: skip
        if at := layout.connection:
            is_plain = len(at) == 1 and values[at[0]] == "keep-alive"
            request.keep_alive = is_plain or _keeps_alive(request.header("connection"), version)
        if layout.has_body:
            self._frame_body(request)
        if layout.is_forwarded:
            request.origin = self._forwarding.true_origin(request)
        return request

    def _read_head(self, head: bytes) -> tuple[_HeadLayout, list[str], list[str]]:
        """The layout, the three words of the request line, and the values."""
        words = head[: head.find(b"\r")].decode("latin-1").split(" ")
        if len(words) != 3:
            raise self._fault(head)
        names, values = self._parse_fields(head) or self._parse_unusual(head)
        layout = self._layouts[names]
        if words[2] != "HTTP/1.1" and words[2] != "HTTP/1.0":
            raise self._fault(head)
        layout.sightings += 1
        if layout.sightings >= self._sightings_to_compile:
            if layout.sightings == self._sightings_to_compile:
                layout.stencil = header_stencil(layout.names)
            self._expected = layout
        return layout, words, values

    def _check_unfinished(self, data: bytes, seen: int) -> None:
        """Refuse at once what can never become a head, such as a TLS handshake."""
        if data.startswith(b"\r\n"):
            raise _blank_lines(data)
        if not _LINE_START.match(data, 0, 256) or _BARE_LF.search(data, seen, self.max_head):
            raise Refusal(400, "the request is not valid HTTP")
        if len(data) >= self.max_head:
            raise head_too_large()

    def _parse_unusual(self, head: bytes) -> tuple[tuple[bytes, ...], list[str]]:
        """The parsers refuse different methods and targets, so give them a line that both take."""
        line = head.partition(b"\r")[0]
        if _REQUEST_LINE.fullmatch(line):
            fields = self._parse_fields(b"GET / " + head[len(line) - len("HTTP/1.1") :])
            if fields is not None:
                return fields
        raise self._fault(head)

    def _fault(self, head: bytes) -> Exception:
        if head.startswith(b"\r\n"):
            return _blank_lines(head)
        match = _REQUEST_LINE.fullmatch(head.partition(b"\r")[0])
        if not match or _BARE_LF.search(head):
            return Refusal(400, "the request is not valid HTTP")
        if match[1] not in (b"1.0", b"1.1"):
            return Refusal(505, "only HTTP/1.0 and HTTP/1.1 are served")
        if match[1] == b"1.1" and b"\nhost:" not in head.lower():
            return Refusal(400, "the Host header is missing")
        if _LAYERED_CODING.search(head):
            return Refusal(501, "chunked is the only transfer coding served")
        return Refusal(400, "a header is malformed, or the body's length is ambiguous")

    def _frame_body(self, request: Request) -> None:
        length = request.header("content-length")
        coding = request.header("transfer-encoding")
        if coding is None and length is not None:
            request.length = declared_length(length, self.max_body)
            if not request.length:
                return
            request.decoder = Sized(request.length)
        elif length is None and request.version == "HTTP/1.1" and _is_chunked(coding):
            request.decoder = Chunked(self.max_body)
            # h11 puts it in lower case, and the parsers must agree.
            request.values = values = list(request.values)
            values[request.layout.positions["transfer-encoding"][0]] = "chunked"
        else:
            raise self._fault(request.head)
        if "expect" in request.layout.positions and request.version == "HTTP/1.1":
            request.expects_continue = request.has_token("expect", "100-continue")

    def message(self, request: Request, head: ResponseHead, body: bytes) -> bytes:
        if request.keep_alive and not head.closes:
            end = b"\r\n" if request.version == "HTTP/1.1" else b"Connection: keep-alive\r\n\r\n"
        else:
            request.keep_alive = False
            end = b"Connection: close\r\n\r\n"
        if time() >= self._date_expires:
            self._renew_date()
        return b"".join((b"HTTP/1.1 ", head.text, b"" if head.has_date else self._date, end, body))

    def opening(self, request: Request, head: ResponseHead) -> list[Buffer]:
        if _is_sent_in_chunks(request, head):
            text = head.text + b"Transfer-Encoding: chunked\r\n"
            head = ResponseHead(head.code, text, head.length, head.closes, head.has_date)
        elif head.length == UNKNOWN_LENGTH and request.method != "HEAD":
            request.keep_alive = False
        return super().opening(request, head)

    def frame(self, request: Request, head: ResponseHead, data: bytes) -> list[Buffer]:
        if head.length == UNKNOWN_LENGTH and request.version == "HTTP/1.1":
            return [b"%x\r\n" % len(data), data, b"\r\n"]
        return [data]

    def closing(self, request: Request, head: ResponseHead) -> list[Buffer]:
        return [b"0\r\n\r\n"] if _is_sent_in_chunks(request, head) else []

    def breaking_off(self, request: Request, head: ResponseHead) -> bytes | None:
        return b"" if _is_sent_in_chunks(request, head) else super().breaking_off(request, head)

    def last_message(self, data: bytes, head: ResponseHead, body: bytes) -> bytes:
        self._renew_date()
        body = b"" if data.startswith(b"HEAD ") else body
        return b"HTTP/1.1 %b%bConnection: close\r\n\r\n%b" % (head.text, self._date, body)

    def _renew_date(self) -> None:
        second = int(time())
        self._date = f"Date: {format_date_time(second)}\r\n".encode()
        self._date_expires = second + 1


def _blank_lines(data: bytes) -> Interjection:
    """Some clients send a blank line after a body."""
    size = 2
    while data.startswith(b"\r\n", size):
        size += 2
    return Interjection(size)


def _checked_host(host: str) -> str:
    if not _HOST.fullmatch(host):
        raise Refusal(400, "the Host header is not a host")
    return host


def _origin_form(method: str, target: str, layout: _HeadLayout, values: list[str]) -> str:
    """Reduce a whole URL to its path and query. Its host overrules the Host header."""
    if target == "*" and method == "OPTIONS":
        return target
    if not (match := _ABSOLUTE_TARGET.fullmatch(target)):
        raise Refusal(400, "the request target is neither a path nor a URL")
    host = _checked_host(match[1])
    if layout.host is not None:
        values[layout.host] = host
    return "/" + (match[2] or "").removeprefix("/")


@lru_cache(maxsize=16)
def _keeps_alive(connection: str, version: str) -> bool:
    options = {option.strip(" \t") for option in connection.lower().split(",")}
    return "close" not in options and (version == "HTTP/1.1" or "keep-alive" in options)


def _is_chunked(coding: str | None) -> bool:
    return coding is not None and coding.lower() == "chunked"


def _is_sent_in_chunks(request: Request, head: ResponseHead) -> bool:
    return (
        head.length == UNKNOWN_LENGTH and request.version == "HTTP/1.1" and request.method != "HEAD"
    )
