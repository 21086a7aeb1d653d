"""ASGI's WebSocket scope, on the I/O-free core of the websockets library."""

import asyncio
import contextlib
import logging
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

from msgspec import field
from websockets.datastructures import Headers
from websockets.extensions.permessage_deflate import enable_server_permessage_deflate
from websockets.frames import CloseCode, Frame, Opcode
from websockets.http11 import Request as Handshake
from websockets.http11 import Response
from websockets.protocol import Protocol, Side, State
from websockets.server import ServerProtocol

from fpm.config.settings import PoolSettings
from fpm.gateway.asgi import AsgiExchange
from fpm.gateway.conversation import HIGH_WATER
from fpm.gateway.exchange import ClientGone, Exchange, Reporter
from fpm.gateway.scope import AsgiApp, Event, Scope
from fpm.wire.errors import BadResponse
from fpm.wire.request import Request
from fpm.wire.response import ResponseHead, build_head

_CLOSE_SECONDS = 1.0  # for the client to answer a close frame
_INFLATE_STEP = 4096  # compressed input can grow a thousandfold, so it is fed a little at a time
_MESSAGE_OVERHEAD = 256  # so that a flood of empty messages also meets back-pressure

_silent = logging.Logger("fpm.websocket", logging.CRITICAL + 1)


def asks_for_websocket(request: Request) -> bool:
    is_plain_get = request.wire.name == "http" and request.method == "GET" and not request.decoder
    return is_plain_get and request.has_token(b"upgrade", b"websocket")


class WebSocketExchange(AsgiExchange, eq=False):
    """Until the app accepts, this is an HTTP exchange, which is how a denial is sent."""

    _settings: PoolSettings | None = None
    _answer: Response | None = None
    _protocol: Protocol = field(default_factory=lambda: Protocol(Side.SERVER))
    _is_open: bool = False
    _events: deque[tuple[Event, int]] = field(default_factory=deque)
    _unfed: memoryview = memoryview(b"")
    _fragments: bytearray = field(default_factory=bytearray)
    _is_text: bool = False
    _farewell: Event | None = None
    _retirement_code: int = 0
    _timer: asyncio.TimerHandle | None = None
    _awaits_pong: bool = False

    def prepare(self, scope: Scope, settings: PoolSettings) -> None:
        request = self.request
        request.keep_alive = False
        headers = Headers()
        for name, value in scope["headers"]:
            if name.startswith(b"sec-websocket-") or name in (b"connection", b"upgrade"):
                headers[name.decode()] = value.decode("ascii", "backslashreplace")
        extensions = enable_server_permessage_deflate([]) if settings.websocket_compression else []
        server = ServerProtocol(extensions=extensions, logger=_silent)
        self._settings = settings
        self._answer = server.accept(Handshake(request.target, headers))
        limit = settings.websocket_max_message or None
        self._protocol = Protocol(Side.SERVER, max_size=limit, logger=_silent)
        self._protocol.extensions = server.extensions
        self._events.append(({"type": "websocket.connect"}, 0))
        offered = (request.header(b"sec-websocket-protocol") or b"").decode("latin-1")
        del scope["method"]
        scope["type"] = "websocket"
        scope["scheme"] = "wss" if scope["scheme"] == "https" else "ws"
        scope["subprotocols"] = [name.strip() for name in offered.split(",") if name.strip()]
        scope["extensions"] = {"websocket.http.response": {}}

    async def run(
        self, app: AsgiApp, scope: Scope, report: Reporter, done: Callable[[Exchange], None]
    ) -> None:
        await super().run(partial(self._host, app), scope, report, done)

    async def _host(self, app: AsgiApp, scope: Scope, receive: Any, send: Any) -> None:
        assert self._answer is not None
        if self._answer.status_code != 101 or self.request.version != "HTTP/1.1":
            self.fail(400, "the WebSocket handshake is not valid for version 13")
            return
        code = CloseCode.INTERNAL_ERROR
        try:
            await app(scope, receive, send)
            code = CloseCode.NORMAL_CLOSURE
        finally:
            if self._is_open:
                self._close(code)
                while not self.is_complete:
                    await self.next_change()
                self._set_timer(0, None)

    # Events to the app

    async def receive(self) -> Event:
        while not self._events:
            if self._farewell is not None:
                return self._farewell
            if self.has_eof or self.is_complete:
                return {"type": "websocket.disconnect", "code": 1006, "reason": ""}
            if not self._is_open:
                self.transport.set_reading(True)  # to notice a client that leaves
            await self.next_change()
        event, size = self._events.popleft()
        self._buffered -= size
        if self._buffered < HIGH_WATER <= self._buffered + size:
            self._feed()
        return event

    def on_body(self, chunk: bytes, is_last: bool) -> None:
        self._unfed = memoryview(bytes(self._unfed) + chunk if self._unfed else chunk)
        self._feed(was_reading=True)

    def on_room(self) -> None:
        super().on_room()
        if self._is_open:
            self._feed()

    def _feed(self, was_reading: bool = False) -> None:
        """Decode what has arrived, unless the app or the client has fallen behind."""
        protocol = self._protocol
        has_replied = False
        while self._unfed and self._buffered < HIGH_WATER and not self.is_complete:
            step = _INFLATE_STEP if protocol.extensions else len(self._unfed)
            protocol.receive_data(bytes(self._unfed[:step]))
            self._unfed = self._unfed[step:]
            for frame in protocol.events_received():
                if isinstance(frame, Frame) and self._farewell is None:
                    self._take_frame(frame)
            has_replied = self._flush() or has_replied
        self.wake()
        if not self.is_complete:
            is_behind = has_replied and self.transport.backlog > HIGH_WATER
            wanted = self._buffered < HIGH_WATER and not is_behind
            if not (wanted and was_reading):
                self.transport.set_reading(wanted)

    def _take_frame(self, frame: Frame) -> None:
        self._awaits_pong = False
        if frame.opcode in (Opcode.TEXT, Opcode.BINARY):
            self._is_text = frame.opcode is Opcode.TEXT
        elif frame.opcode is not Opcode.CONT:
            return
        data = frame.data
        if self._fragments or not frame.fin:
            self._fragments += data
            if not frame.fin:
                return
            data, self._fragments = self._fragments, bytearray()
        try:
            text = str(data, "utf-8") if self._is_text else None
        except UnicodeDecodeError:
            self._protocol.fail(CloseCode.INVALID_DATA, "the text is not UTF-8")
            self._flush()
            return
        event = {
            "type": "websocket.receive",
            "text": text,
            "bytes": None if self._is_text else bytes(data),
        }
        size = len(data) + _MESSAGE_OVERHEAD
        self._events.append((event, size))
        self._buffered += size

    # Events from the app

    async def send(self, event: Event) -> None:
        kind = event["type"]
        if self._is_open:
            if self._protocol.state is not State.OPEN or self.has_eof or self.is_complete:
                self.has_eof = True
                raise ClientGone
            if kind == "websocket.send":
                if (text := event.get("text")) is not None:
                    self._protocol.send_text(text.encode())
                else:
                    self._protocol.send_binary(event["bytes"])
                self._flush()
                await self.pace()
                return
            if kind == "websocket.close":
                self._close(
                    event.get("code") or CloseCode.NORMAL_CLOSURE, event.get("reason") or ""
                )
                return
        elif self.has_eof or self.failure:
            raise ClientGone
        elif kind.startswith("websocket.http.response."):
            await super().send(event | {"type": kind.removeprefix("websocket.")})
            return
        elif kind == "websocket.accept" and self.head is None:
            self._accept(event)
            return
        elif kind == "websocket.close" and self.head is None:
            self.fail(403)
            self._finish()
            return
        raise BadResponse(f"the app sent {kind!r} out of turn")

    def _accept(self, event: Event) -> None:
        assert self._answer is not None
        fields = [
            (name.encode(), value.encode()) for name, value in self._answer.headers.raw_items()
        ]
        if subprotocol := event.get("subprotocol"):
            fields.append((b"Sec-WebSocket-Protocol", subprotocol.encode()))
        fields += [(bytes(name), value) for name, value in event.get("headers") or ()]
        lines = build_head(b"200 ", fields).text.partition(b"\r\n")[2]
        text = b"101 Switching Protocols\r\nConnection: Upgrade\r\n" + lines
        self.head = ResponseHead(101, text, 0, closes=True, has_date=True)
        self.is_started = self._is_open = True
        self.transport.write(b"HTTP/1.1 %b\r\n" % text)
        self._ping_later()
        self.transport.open_tunnel()
        if self._retirement_code:
            self._close(self._retirement_code)

    def _flush(self) -> bool:
        """Send what the protocol has made, and say whether there was anything."""
        pieces = self._protocol.data_to_send()
        for piece in pieces:
            if self.is_complete:
                break
            if piece:
                self.sent += len(piece)
                with contextlib.suppress(ClientGone):
                    self.transport.write(piece)
            else:
                self._end()
        return bool(pieces)

    # Staying alive, and closing

    def _set_timer(self, seconds: float, callback: Callable[[], None] | None) -> None:
        if self._timer is not None:
            self._timer.cancel()
        if seconds and callback is not None:
            self._timer = asyncio.get_running_loop().call_later(seconds, callback)

    def _ping_later(self) -> None:
        assert self._settings is not None
        self._set_timer(self._settings.websocket_ping_interval, self._ping)

    def _ping(self) -> None:
        assert self._settings is not None
        self._awaits_pong = True
        if self._settings.websocket_ping_timeout:
            self._set_timer(self._settings.websocket_ping_timeout, self._check_pong)
        else:
            self._ping_later()
        self._protocol.send_ping(b"")
        self._flush()

    def _check_pong(self) -> None:
        # A pong cannot be seen while reading is held up for the app's sake.
        if self._awaits_pong and self._buffered < HIGH_WATER:
            self._protocol.fail(CloseCode.INTERNAL_ERROR, "no answer to a ping")
            self._flush()
        else:
            assert self._settings is not None
            rest = self._settings.websocket_ping_interval - self._settings.websocket_ping_timeout
            self._set_timer(max(rest, 0.001), self._ping)

    def on_retirement(self, code: int) -> None:
        self._retirement_code = code
        if self._is_open:
            self._close(code)

    def on_eof(self) -> None:
        super().on_eof()
        if self._is_open and not self._unfed:
            self._end()

    def _close(self, code: int, reason: str = "") -> None:
        if self.has_eof:
            self._end()
        elif self._protocol.state is State.OPEN and not self.is_complete:
            self._protocol.send_close(code, reason)
            self._set_timer(_CLOSE_SECONDS, self._end)
            self._flush()

    def _end(self) -> None:
        if self._farewell is None:
            protocol = self._protocol
            is_ours = protocol.close_rcvd is None or protocol.close_rcvd_then_sent is False
            close = protocol.close_sent if is_ours else protocol.close_rcvd
            code, reason = (int(close.code), close.reason) if close else (1006, "")
            self._farewell = {"type": "websocket.disconnect", "code": code, "reason": reason}
        self._set_timer(0, None)
        self.is_complete = self.has_eof = True
        self._finish()
