"""The responses that the master gives itself: refusals, the status page and the ping."""

import asyncio
import contextlib
import socket
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace

from fpm.config.settings import PoolSettings
from fpm.ipc.handoff import Handoff, Parcel
from fpm.ipc.snapshot import PoolSnapshot
from fpm.report.status_page import render_ping, render_status
from fpm.system.descriptors import first_scarce_descriptor
from fpm.wire.base import Wire
from fpm.wire.errors import Interjection, Refusal
from fpm.wire.protocols import Protocols
from fpm.wire.proxy_header import read_proxy_header
from fpm.wire.request import Origin, Request
from fpm.wire.response import ResponseHead, build_head, plain_page, status_line

_LINGER_SECONDS = 1.0  # closing with unread data would reset the response
_PAGE_SECONDS = 10.0
_MAX_PAGE_REQUEST = 128 * 1024
_READ = 64 * 1024


class Replies:
    def __init__(self, settings: PoolSettings, snapshot: Callable[[], PoolSnapshot]) -> None:
        self.tasks: set[asyncio.Task[None]] = set()
        self._snapshot = snapshot
        self._status_turn = asyncio.Lock()
        self._scarce_descriptor = first_scarce_descriptor()
        self.configure(settings)

    def configure(self, settings: PoolSettings) -> None:
        self._settings = settings
        self._paths = {settings.pm_status_path, settings.ping_path} - {""}
        # The master may be root, so it reads clients' bytes with the parser that has no C in it.
        self._protocols = Protocols(replace(settings, http_parser="h11"))

    def close(self) -> None:
        """Give the conversations a last moment, so that a silent client cannot delay the exit."""

        def cancel_all() -> None:
            for task in self.tasks:
                task.cancel()

        asyncio.get_running_loop().call_later(2 * _LINGER_SECONDS, cancel_all)

    def asks_for_page(self, parcel: Parcel, data: bytes) -> bool:
        if any(path.encode() in data for path in self._paths):
            with contextlib.suppress(Refusal):
                request = self._parse(parcel, data)
                return request is not None and request.script in self._paths
        return False

    def is_partial_head(self, parcel: Parcel, data: bytes) -> bool:
        """Only proxies speak the other protocols, and they send a head in one piece."""
        try:
            wire, data = self._open(parcel, data)
        except Refusal:
            return False
        is_http = wire.name == "http" and data[:1].isalpha()
        has_bare_lf = data.count(b"\n") != data.count(b"\r\n")  # which a worker refuses at once
        return not data or (is_http and b"\n\r\n" not in data and not has_bare_lf)

    def has_begun(self, parcel: Parcel) -> bool:
        """Whether the client has sent more than a PROXY header."""
        with contextlib.suppress(Refusal):
            return bool(self._open(parcel, parcel.data)[1])
        return False

    def refuse(self, arrival: Handoff, status: int, reason: str) -> None:
        async def answer(sock: socket.socket, data: bytes) -> bytes:
            with contextlib.suppress(BlockingIOError):
                data += sock.recv(_READ)
            return self._last_message(arrival.parcel, data, *plain_page(status, reason))

        self._converse(arrival, answer)

    def serve_page(self, arrival: Handoff) -> None:
        async def answer(sock: socket.socket, data: bytes) -> bytes:
            try:
                while (request := self._parse(arrival.parcel, data)) is None:
                    more = await asyncio.get_running_loop().sock_recv(sock, _READ)
                    if not more or len(data) > _MAX_PAGE_REQUEST:
                        return b""
                    data += more
            except Refusal as refusal:
                return self._last_message(
                    arrival.parcel, data, *plain_page(refusal.status, str(refusal))
                )
            head, body = await self._page(request)
            return request.wire.last_message(
                request.head, head, b"" if request.method == "HEAD" else body
            )

        self._converse(arrival, answer)

    async def _page(self, request: Request) -> tuple[ResponseHead, bytes]:
        code = 200
        if request.script not in self._paths:
            code, headers, body = 404, [("Content-Type", "text/plain")], b"File not found.\n"
        elif request.script == self._settings.ping_path:
            headers, body = render_ping(self._settings.ping_response)
        else:
            # Any client may ask, so a flood gets one page for each turn of the loop.
            await self._status_turn.acquire()
            asyncio.get_running_loop().call_soon(self._status_turn.release)
            headers, body = render_status(self._snapshot(), request.query, time.time())
        head = build_head(
            status_line(code), [(name.encode(), value.encode()) for name, value in headers]
        )
        return (head if request.wire.name == "fastcgi" else head.with_length(len(body))), body

    def _converse(
        self, arrival: Handoff, answer: Callable[[socket.socket, bytes], Awaitable[bytes]]
    ) -> None:
        try:
            data = arrival.read_data(_MAX_PAGE_REQUEST)
            sock = socket.socket(fileno=arrival.connection)
        except (OSError, ValueError):  # a worker passed on nonsense
            arrival.close()
            return
        arrival.close_file()
        sock.setblocking(False)
        task = asyncio.create_task(self._answer_and_close(sock, answer(sock, data)))
        self.tasks.add(task)
        task.add_done_callback(self.tasks.discard)

    async def _answer_and_close(self, sock: socket.socket, answer: Awaitable[bytes]) -> None:
        loop = asyncio.get_running_loop()
        may_wait = sock.fileno() < self._scarce_descriptor
        with sock, contextlib.suppress(OSError):  # TimeoutError is one
            async with asyncio.timeout(_PAGE_SECONDS if may_wait else 0):
                await loop.sock_sendall(sock, await answer)
            sock.shutdown(socket.SHUT_WR)
            async with asyncio.timeout(_LINGER_SECONDS if may_wait else 0):
                while await loop.sock_recv(sock, _READ):
                    await asyncio.sleep(0)  # a read that is ready at once does not yield

    def _open(self, parcel: Parcel, data: bytes) -> tuple[Wire, bytes]:
        """The connection's protocol, and its bytes after any PROXY header."""
        if parcel.has_proxy_header:
            header = read_proxy_header(data, Origin(*parcel.origin)) if data else None
            data = data[header[1] :] if header else b""
        return self._protocols.choose(parcel.protocol, data or b" "), data

    def _parse(self, parcel: Parcel, data: bytes) -> Request | None:
        wire, data = self._open(parcel, data)
        try:
            return wire.parse(data, Origin(*parcel.origin)) if data else None
        except Interjection:
            raise Refusal(400, "the request does not begin where it should") from None

    def _last_message(self, parcel: Parcel, data: bytes, head: ResponseHead, body: bytes) -> bytes:
        try:
            wire, data = self._open(parcel, data)
        except Refusal:
            return b""
        return wire.last_message(data, head, body)
