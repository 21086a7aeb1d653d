"""ASGI's HTTP scope: the events of one request and its response."""

import asyncio
import time
from typing import IO

from fpm.gateway.conversation import HIGH_WATER, Conversation, cached_head_of, head_of
from fpm.gateway.exchange import ClientGone
from fpm.gateway.scope import Event
from fpm.wire.errors import BadResponse
from fpm.wire.http import CONTINUE
from fpm.wire.response import UNKNOWN_LENGTH

# A stream whose body is not wanted, as for HEAD, is told after this long that the client left.
_UNWANTED_STREAM_SECONDS = 1.0


class AsgiExchange(Conversation, eq=False):
    earlier_body: IO[bytes] | None = None  # what had arrived before the app was called
    has_whole_body: bool = True
    _chunks: list[bytes] | None = None
    _buffered: int = 0
    _is_body_read: bool = False
    _is_finished: bool = False  # the app has sent its last event
    _knows_disconnect: bool = False
    _unwanted_since: float = 0.0

    def on_body(self, chunk: bytes, is_last: bool) -> None:
        self.has_whole_body = is_last
        if self._chunks is None:
            self._chunks = []
        self._chunks.append(chunk)
        self._buffered += len(chunk)
        if self._buffered >= HIGH_WATER and not is_last:
            self.transport.set_reading(False)
        self.wake()

    async def receive(self) -> Event:
        while not self._is_finished and not self.failure:
            if not self._is_body_read and (event := self._take_body()):
                return event
            if self.has_eof:
                break
            if self.request.expects_continue and not self.is_started:
                self.request.expects_continue = False
                try:
                    self.transport.write(CONTINUE)
                except ClientGone:
                    break
            if not self.is_complete:
                self.transport.set_reading(True)
            elif not self._is_body_read:
                break  # the connection has moved on without the rest of the body
            await self.next_change()
        self._knows_disconnect = not self._is_finished
        return {"type": "http.disconnect"}

    def _take_body(self) -> Event | None:
        if self.earlier_body is not None:
            if len(body := self.earlier_body.read(HIGH_WATER)) == HIGH_WATER:
                return {"type": "http.request", "body": body, "more_body": True}
            self.earlier_body = None
        else:
            body = b""
        if self._chunks:
            body = b"".join([body, *self._chunks] if body else self._chunks)
            self._chunks, self._buffered = None, 0
        if not body and not self.has_whole_body:
            return None
        self._is_body_read = self.has_whole_body
        return {"type": "http.request", "body": body, "more_body": not self.has_whole_body}

    async def send(self, event: Event) -> None:
        kind = event["type"]
        if self._knows_disconnect or self.failure:
            raise ClientGone
        if kind == "http.response.start" and self.head is None:
            status, headers = event["status"], event.get("headers", ())
            if type(headers) is not list:
                headers = list(headers)
            try:
                head = self.head = cached_head_of(status, *headers)
            except TypeError:  # a header that is a list cannot be a key
                head = self.head = head_of(status, *headers)
            if head.length == UNKNOWN_LENGTH:
                asyncio.get_running_loop().call_soon(self._open_stream)
        elif kind == "http.response.body":
            if self._is_finished:
                return  # the spec has it ignored
            body = event.get("body", b"")
            if type(body) is not bytes:
                body = bytes(memoryview(body))
            if event.get("more_body"):
                await self._send_more(body)
                return
            try:
                self.send_body(body, True)
            except ClientGone:
                self.is_complete = True  # raising would cost the app its background tasks
            self._finish()
        elif kind == "http.response.pathsend" and not self._is_finished:
            try:
                await self._send_path(event["path"])
            except ClientGone:
                self.is_complete = True
            self._finish()
        else:
            raise BadResponse(f"the app sent {kind!r} out of turn")

    def _open_stream(self) -> None:
        """An event stream's client should get the head before the first event, however late."""
        if not self.is_started and not self.is_complete:
            try:
                self.send_body(b"", False)
            except ClientGone:
                self.on_eof()

    async def _send_more(self, body: bytes) -> None:
        self.send_more(body)
        if not self.is_complete:
            await self.pace()
            return
        self.transport.release(self)
        if not self.has_body:
            self._unwanted_since = self._unwanted_since or time.monotonic()
            if time.monotonic() - self._unwanted_since > _UNWANTED_STREAM_SECONDS:
                self.on_eof()
                raise ClientGone
            await asyncio.sleep(0)

    async def _send_path(self, path: str) -> None:
        with open(path, "rb", buffering=0) as file:
            if self.send_file(file.fileno(), 0):
                return
            while not self.is_complete and (block := file.read(HIGH_WATER)):
                await self._send_more(block)
        self.send_body(b"", True)

    def _finish(self) -> None:
        self._is_finished = True
        self.transport.release(self)
        if self._change is not None:
            self.wake()

    def conclude(self) -> None:
        if not self.has_eof:
            raise BadResponse("the app returned before its response was complete")
        self.is_complete = True
        head = self.head if self.is_started else None
        self.transport.break_off(
            self.request.wire.breaking_off(self.request, head) if head else b""
        )
