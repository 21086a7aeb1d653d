"""One HTTP request and its answer, within limits of size and time."""

import asyncio
import json
import socket
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from http import HTTPStatus

import h11
import msgspec

MAX_HEAD = 8192
MAX_BODY = 8192
READ_TIMEOUT = 5.0  # for the whole request
WRITE_TIMEOUT = 10.0
LINGER_TIMEOUT = 1.0

Headers = Sequence[tuple[str, str]]


@dataclass(frozen=True)
class Reply:
    status: int
    body: bytes | AsyncIterator[bytes]
    content_type: str = "application/json"
    headers: Headers = ()


class Refusal(Exception):
    def __init__(self, status: int, reason: str, headers: Headers = ()) -> None:
        super().__init__(reason)
        self.reply = Reply(status, json_line({"ok": False, "error": reason}), headers=headers)


def json_line(document: object) -> bytes:
    # Printable ASCII only, so that a request's text cannot act on a curl user's terminal.
    return json.dumps(msgspec.to_builtins(document)).encode() + b"\n"


class Exchange:
    def __init__(self, sock: socket.socket) -> None:
        self._sock = sock
        self._loop = asyncio.get_running_loop()
        self._http = h11.Connection(h11.SERVER, max_incomplete_event_size=MAX_HEAD)
        self._read_deadline = self._loop.time() + READ_TIMEOUT
        self._wants_body = True

    async def read_head(self) -> h11.Request:
        event = await self._next_event()
        if not isinstance(event, h11.Request):
            raise ConnectionAbortedError
        self._wants_body = event.method != b"HEAD"
        return event

    async def read_body(self) -> bytes:
        if self._http.they_are_waiting_for_100_continue:
            await self._send(h11.InformationalResponse(status_code=100, headers=[]))
        body = b""
        while isinstance(event := await self._next_event(), h11.Data):
            body += event.data
            if len(body) > MAX_BODY:
                raise Refusal(413, f"the body is longer than {MAX_BODY} bytes")
        return body

    async def answer(self, reply: Reply) -> None:
        headers = [
            ("Content-Type", reply.content_type),
            ("Cache-Control", "no-store"),
            ("X-Content-Type-Options", "nosniff"),
            ("Connection", "close"),
            *reply.headers,
        ]
        if isinstance(reply.body, bytes):
            headers.append(("Content-Length", str(len(reply.body))))
        reason = HTTPStatus(reply.status).phrase
        await self._send(h11.Response(status_code=reply.status, headers=headers, reason=reason))
        if not isinstance(reply.body, bytes):
            async for piece in reply.body:
                await self._send(h11.Data(piece))
        elif self._wants_body:
            await self._send(h11.Data(reply.body))
        await self._send(h11.EndOfMessage())
        await self._linger()

    async def _linger(self) -> None:
        """Closing with input unread would reset the connection, and lose the answer."""
        self._sock.shutdown(socket.SHUT_WR)
        async with asyncio.timeout(LINGER_TIMEOUT):
            while await self._receive():
                pass

    async def _next_event(self) -> object:
        try:
            async with asyncio.timeout_at(self._read_deadline):
                while (event := self._http.next_event()) is h11.NEED_DATA:
                    self._http.receive_data(await self._receive())
        except TimeoutError:
            raise Refusal(408, "the request took too long to arrive") from None
        except h11.RemoteProtocolError as error:
            raise Refusal(error.error_status_hint, f"bad request: {error}") from None
        return event

    async def _receive(self) -> bytes:
        await asyncio.sleep(0)  # sock_recv does not yield while a client keeps sending
        return await self._loop.sock_recv(self._sock, 1024)

    async def _send(self, event: h11.Event) -> None:
        if data := self._http.send(event):
            async with asyncio.timeout(WRITE_TIMEOUT):
                await self._loop.sock_sendall(self._sock, data)
