"""One request and its response: the rules that WSGI and ASGI share."""

from __future__ import annotations

import os
import traceback
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from msgspec import Struct

from fpm.ipc.messages import Level
from fpm.system.logfiles import printable
from fpm.wire.base import SMALL_BODY, Buffer
from fpm.wire.errors import BadResponse
from fpm.wire.request import Request
from fpm.wire.response import NO_BODY, UNKNOWN_LENGTH, ResponseHead, plain_page

Reporter = Callable[[Level, str], None]

CLIENT_LEFT = 499  # nginx's status for a request that was never answered


class ClientGone(ConnectionError):
    """Raised into the app when its response has nowhere to go."""


class FileSlice(NamedTuple):
    descriptor: int
    offset: int
    size: int


class Transport(Protocol):
    """The connection, as an exchange uses it. Writing never blocks, and may raise ClientGone."""

    is_gone: bool

    @property
    def backlog(self) -> int:
        """Bytes in memory that the client has yet to take."""

    def write(self, data: bytes) -> None: ...

    def reply(self, message: bytes) -> None:
        """Write a whole response."""

    def write_parts(self, parts: Sequence[Buffer | FileSlice]) -> None: ...

    def write_piece(self, parts: Sequence[Buffer], size: int) -> bool:
        """Write part of a body that goes on. Say whether the client lags."""

    def wait_for_room(self) -> None:
        """Block while the backlog is larger than a worker should keep."""

    def break_off(self, farewell: bytes | None) -> None:
        """Close after these bytes or, given None, with a reset."""

    def set_reading(self, wanted: bool) -> None: ...

    def open_tunnel(self) -> None:
        """From now on, treat all that arrives as body."""

    def release(self, exchange: Exchange) -> None:
        """The response is over, and the connection may go on to another request."""


# A Struct is built in C, which costs a fifth of an __init__. With gc=False its stores are cheaper
# too, but a cycle through it would never be freed.
class Exchange(Struct, eq=False, gc=False):
    request: Request
    transport: Transport
    began: float
    ended: float = 0.0  # when the app returned
    head: ResponseHead | None = None
    is_started: bool = False  # some of the response is on the wire
    # Nothing more will be. Set only after the last write, since the watchdog may then pass on or
    # close the connection.
    is_complete: bool = False
    sent: int = 0  # bytes of body
    failure: int = 0  # the status to record in place of the head's

    @property
    def status(self) -> int:
        return self.failure or (self.head.code if self.head and self.is_started else CLIENT_LEFT)

    def send_body(self, body: bytes, is_last: bool) -> None:
        """Send the next piece of the body, after the head if that has not gone yet."""
        head = self.head
        if head is None:
            raise BadResponse("the app gave a body before its status and headers")
        size = len(body)
        request = self.request
        if not self.is_started:
            if request.decoder is not None and request.has_unread_body():
                request.keep_alive = False  # the rest of the body may never be read
            if head.length == UNKNOWN_LENGTH and is_last and (size or request.method != "HEAD"):
                head = self.head = head.with_length(size)
            if head.length == size <= SMALL_BODY and request.method != "HEAD":
                # The usual response, whole in one piece, takes one buffer and one write.
                message = request.wire.message(request, head, body)
                self.is_started, self.sent = True, size
                try:
                    self.transport.reply(message)
                except ClientGone:
                    self.sent = 0
                    raise
                self.is_complete = True
                return
        self._send_piece(head, body, is_last)

    def send_more(self, body: bytes) -> bool:
        """As `send_body`, for a piece that is not known to be the last. True if the client lags."""
        head = self.head
        if head is not None and self.is_started and not self.is_complete and type(body) is bytes:
            sent = self.sent + len(body)
            if body and (head.length == UNKNOWN_LENGTH or sent < head.length):
                parts = self.request.wire.frame(self.request, head, body)
                lags = self.transport.write_piece(parts, len(body))
                self.sent = sent
                return lags
        self.send_body(body, False)
        return not self.is_complete

    def _send_piece(self, head: ResponseHead, body: bytes, is_last: bool) -> None:
        request = self.request
        wire = request.wire
        if not isinstance(body, bytes):
            raise BadResponse(f"a body must be bytes, not {type(body).__name__}")
        if self.is_complete:
            if self.failure:
                raise ClientGone
            if body and self.has_body:
                raise BadResponse("the body is longer than its Content-Length")
            return
        length = head.length if self.has_body else 0
        if length != UNKNOWN_LENGTH and self.sent + len(body) >= length:
            body, excess = body[: length - self.sent], body[length - self.sent :]
            is_last = True
        elif length != UNKNOWN_LENGTH and is_last:
            raise BadResponse("the body is shorter than its Content-Length")
        else:
            excess = b""
        parts = [] if self.is_started else wire.opening(request, head)
        if body:
            parts += wire.frame(request, head, body)
        if is_last:
            parts += wire.closing(request, head)
        self.is_started = True
        self.transport.write_parts(parts)
        self.sent += len(body)
        if is_last:
            self.is_complete = True
        if excess:
            self._send_piece(head, excess, is_last)

    def send_file(self, descriptor: int, offset: int) -> bool:
        """Send a regular file as the whole body, without copying it. False if that cannot be."""
        head, request = self.head, self.request
        if head is None or self.is_started or not (request.wire.sends_files and self.has_body):
            return False
        size = os.fstat(descriptor).st_size - offset
        if size <= SMALL_BODY or size < head.length or head.length == 0:
            return False
        if head.length == UNKNOWN_LENGTH:
            head = self.head = head.with_length(size)
        self.send_body(b"", False)
        self.transport.write_parts([FileSlice(descriptor, offset, head.length)])
        self.sent, self.is_complete = head.length, True
        return True

    @property
    def has_body(self) -> bool:
        return self.request.method != "HEAD" and not (self.head and self.head.length == NO_BODY)

    def fail(self, status: int, reason: str = "") -> None:
        """Answer with an error or, if it is too late for that, make the response look cut."""
        if self.is_complete:
            return
        if self.transport.is_gone:
            self.is_complete = True
            return
        self.failure = status
        try:
            if self.is_started and self.head is not None:
                self.transport.break_off(self.request.wire.breaking_off(self.request, self.head))
                self.is_complete = True
            else:
                self.head, body = plain_page(status, reason)
                self.send_body(body, True)
        except ClientGone:
            self.is_complete = True

    def report_error(self, report: Reporter, error: BaseException) -> None:
        request = printable(f"{self.request.method} {self.request.target[:1024]}")
        trace = "".join(traceback.format_exception(error)).rstrip()
        report("error", f'the app failed on "{request}"\n{trace}')

    # What the connection and the worker tell an exchange. Only ASGI has a use for these.

    def on_body(self, chunk: bytes, is_last: bool) -> None:
        pass

    def on_eof(self) -> None:
        """The client will send nothing more, and may have left."""

    def on_room(self) -> None:
        """The backlog has gone, or the connection has."""

    def on_retirement(self, code: int) -> None:
        """The worker is going, and will not wait for an exchange that has no end."""
