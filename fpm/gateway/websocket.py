"""ASGI's WebSocket scope: the handshake, messages both ways, pings and closing."""

import asyncio
import contextlib
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

from msgspec import field
from websockets.frames import CloseCode

from fpm.config.settings import PoolSettings
from fpm.gateway.asgi import AsgiExchange
from fpm.gateway.conversation import HIGH_WATER
from fpm.gateway.exchange import ClientGone, Exchange, Reporter
from fpm.gateway.scope import AsgiApp, Event, Scope
from fpm.wire.errors import BadResponse, Refusal
from fpm.wire.response import plain_page
from fpm.wire.websocket import VERSION, Framer, Handshake, Message, asks_for_websocket

__all__ = ["WebSocketExchange", "asks_for_websocket"]

# For the client to answer a close frame. A retiring worker allows a second, and the app needs
# the rest of it to act on its disconnect.
_CLOSE_SECONDS = 0.5
_MESSAGE_OVERHEAD = 256  # so that a flood of empty messages also meets back-pressure
_SENDS_BETWEEN_YIELDS = 16


class WebSocketExchange(AsgiExchange, eq=False):
    """Until the app accepts, this is an HTTP exchange, which is how a denial is sent."""

    _settings: PoolSettings | None = None
    _handshake: Handshake | None = None
    _framer: Framer | None = None  # once the app has accepted
    _is_announced: bool = False  # the app has had websocket.connect
    _messages: deque[Message] = field(default_factory=deque)
    _held: int = 0  # the size of those messages
    _receiver: asyncio.Future[None] | None = None
    _burst: int = 0  # messages sent since the app last waited
    _is_paused: bool = False
    _owes_pongs: bool = False  # to a client that does not read them
    _is_heard: bool = True  # since the last ping
    _has_hung_up: bool = False
    _retirement_code: int = 0
    _timer: asyncio.TimerHandle | None = None

    def prepare(self, scope: Scope, settings: PoolSettings) -> None:
        self.request.keep_alive = False
        self._settings = settings
        offered = self.request.header("sec-websocket-protocol") or ""
        del scope["method"]
        scope["type"] = "websocket"
        scope["asgi"]["spec_version"] = "2.5"
        scope["scheme"] = "wss" if scope["scheme"] == "https" else "ws"
        scope["subprotocols"] = [name.strip() for name in offered.split(",") if name.strip()]
        scope["extensions"] = {"websocket.http.response": {}}

    async def run(
        self, app: AsgiApp, scope: Scope, report: Reporter, done: Callable[[Exchange], None]
    ) -> None:
        await super().run(partial(self._host, app), scope, report, done)

    async def _host(self, app: AsgiApp, scope: Scope, receive: Any, send: Any) -> None:
        assert self._settings is not None
        try:
            self._handshake = Handshake(self.request, self._settings.websocket_compression)
        except Refusal as refusal:
            fields = [(b"Sec-WebSocket-Version", VERSION.encode())]
            self.head, body = plain_page(refusal.status, str(refusal), fields)
            with contextlib.suppress(ClientGone):
                self.send_body(body, True)
            return
        code = CloseCode.INTERNAL_ERROR
        try:
            await app(scope, receive, send)
            code = CloseCode.NORMAL_CLOSURE
        finally:
            if self._framer is not None:
                self._close(code)
                while not self.is_complete:
                    await self.receive()  # the client's close frame comes after its messages
                self._set_timer(0, None)

    # Events to the app

    async def receive(self) -> Event:
        messages = self._messages
        while not messages:
            if self._framer is None or self.is_complete:
                if event := self._event_unless_open():
                    return event
                await self.next_change()
            elif self._receiver is None:
                # A bare future costs less than the event that any number of tasks can wait on.
                self._receiver = asyncio.get_running_loop().create_future()
                self._burst = 0
                try:
                    await self._receiver
                finally:
                    self._receiver = None
            else:
                await self.next_change()
        message = messages.popleft()
        self._held -= len(message) + _MESSAGE_OVERHEAD
        if self._is_paused and self._held < HIGH_WATER:
            self._read_on()
        if type(message) is str:
            return {"type": "websocket.receive", "text": message, "bytes": None}
        return {"type": "websocket.receive", "text": None, "bytes": message}

    def _event_unless_open(self) -> Event | None:
        if not self._is_announced:
            self._is_announced = True
            return {"type": "websocket.connect"}
        if self.is_complete or self.has_eof:
            self.has_eof = True
            code, reason = self._framer.ending if self._framer else (1006, "")
            return {"type": "websocket.disconnect", "code": code, "reason": reason}
        self.transport.set_reading(True)  # to notice a client that leaves
        return None

    def wake(self) -> None:
        if (receiver := self._receiver) is not None and not receiver.done():
            receiver.set_result(None)
        if self._change is not None:
            super().wake()

    def on_body(self, chunk: bytes, is_last: bool) -> None:
        assert self._framer is not None
        self._is_heard = True
        self._framer.feed(chunk)
        self._read_on()

    def on_room(self) -> None:
        self.wake()
        if self._owes_pongs:
            self._owes_pongs = False
            self._read_on()

    def on_eof(self) -> None:
        self._has_hung_up = self.has_eof = True
        self.wake()
        if self._framer is not None and not self._framer.has_unread:
            self._end()

    def _read_on(self) -> None:
        """Decode what has arrived, and read more unless the app or the client has fallen behind."""
        framer = self._framer
        if framer is None or self.is_complete:
            return
        while framer.has_unread and self._held < HIGH_WATER:
            if (message := framer.next_message()) is not None:
                self._messages.append(message)
                self._held += len(message) + _MESSAGE_OVERHEAD
        self.wake()
        if framer.has_output:
            self._flush(framer)
            self._owes_pongs = self.transport.backlog > HIGH_WATER
        if self._has_hung_up and not framer.has_unread:
            self._end()
        is_behind = self._held >= HIGH_WATER or self._owes_pongs
        if is_behind != self._is_paused and not self.is_complete:
            self._is_paused = is_behind
            self.transport.set_reading(not is_behind)

    # Events from the app

    async def send(self, event: Event) -> None:
        framer = self._framer
        if framer is None:
            await self._answer_handshake(event)
            return
        if self.has_eof or not framer.is_open:
            self.has_eof = True  # so that the error is not logged, if the app lets it out
            raise ClientGone
        kind = event["type"]
        if kind == "websocket.send":
            if (text := event.get("text")) is not None:
                frame = framer.frame(text.encode(), True)
            elif (data := event.get("bytes")) is not None:
                frame = framer.frame(
                    data if type(data) is bytes else bytes(memoryview(data)), False
                )
            else:
                raise BadResponse("websocket.send has neither text nor bytes")
            self.sent += len(frame)
            self.transport.write(frame)
            self._burst += 1
            if self._burst >= _SENDS_BETWEEN_YIELDS or self.transport.backlog > HIGH_WATER:
                await self._give_way()
        elif kind == "websocket.close":
            self._close(event.get("code") or CloseCode.NORMAL_CLOSURE, event.get("reason") or "")
        else:
            raise BadResponse(f"the app sent {kind!r} out of turn")

    async def _give_way(self) -> None:
        """Let other tasks run, for as long as the client lags."""
        self._burst = 0
        await asyncio.sleep(0)
        while self.transport.backlog > HIGH_WATER and not self.is_complete:
            await self.next_change()

    async def _answer_handshake(self, event: Event) -> None:
        kind = event["type"]
        if self.has_eof or self.failure:
            self.has_eof = True
            raise ClientGone
        if kind.startswith("websocket.http.response."):
            await super().send(event | {"type": kind.removeprefix("websocket.")})
        elif kind == "websocket.accept" and self.head is None:
            self._accept(event)
        elif kind == "websocket.close" and self.head is None:
            self.fail(403)
            self.transport.release(self)
            self.wake()
        else:
            raise BadResponse(f"the app sent {kind!r} out of turn")

    def _accept(self, event: Event) -> None:
        assert self._handshake is not None and self._settings is not None
        self.head = self._handshake.acceptance(event.get("subprotocol"), event.get("headers") or ())
        self._framer = Framer(self._handshake.extensions, self._settings.websocket_max_message)
        self._handshake = None
        self.is_started = self._is_announced = True
        self.transport.write(b"HTTP/1.1 %b\r\n" % self.head.text)
        self._set_timer(self._settings.websocket_ping_interval, self._ping)
        self.transport.open_tunnel()
        if self._retirement_code:
            self._close(self._retirement_code)

    def _flush(self, framer: Framer) -> None:
        if output := framer.take_output():
            self.sent += len(output)
            with contextlib.suppress(ClientGone):
                self.transport.write(output)
        if framer.is_over:
            self._end()

    # Staying alive, and closing

    def _set_timer(self, seconds: float, callback: Callable[[], None] | None) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
        if seconds and callback is not None:
            self._timer = asyncio.get_running_loop().call_later(seconds, callback)

    def _ping(self) -> None:
        assert self._settings is not None and self._framer is not None
        if self.is_complete:
            return
        if timeout := self._settings.websocket_ping_timeout:
            self._set_timer(timeout, self._check_pong_soon)
        else:
            self._set_timer(self._settings.websocket_ping_interval, self._ping)
        self._is_heard = False
        self._framer.ping()
        self._flush(self._framer)

    def _check_pong_soon(self) -> None:
        # If the app has blocked the loop, the pong is waiting to be read.
        self._set_timer(0.001, self._check_pong)

    def _check_pong(self) -> None:
        assert self._settings is not None and self._framer is not None
        # No pong can be seen while reading is held up, or the ping is still in the backlog.
        if self._is_heard or self._is_paused or self.transport.backlog or self.is_complete:
            rest = self._settings.websocket_ping_interval - self._settings.websocket_ping_timeout
            self._set_timer(max(rest, 0.001), self._ping)
        else:
            self._framer.fail(CloseCode.INTERNAL_ERROR, "no answer to a ping")
            self._flush(self._framer)

    def on_retirement(self, code: int) -> None:
        self._retirement_code = code
        self._close(code)

    def fail(self, status: int, reason: str = "") -> None:
        """When the loop is stuck and the worker goes, the watchdog calls this from its thread."""
        framer = self._framer
        if framer is None:
            super().fail(status, reason)
        elif not self.is_complete:
            self.is_complete = self.has_eof = True
            if framer.is_open:
                framer.close(self._retirement_code or CloseCode.SERVICE_RESTART)
                with contextlib.suppress(ClientGone):
                    self.transport.write(framer.take_output())

    def _close(self, code: int, reason: str = "") -> None:
        framer = self._framer
        if framer is not None and framer.is_open and not self.is_complete:
            if self._has_hung_up:
                self._end()
                return
            framer.close(code, reason)
            self._set_timer(_CLOSE_SECONDS, self._end)
            self._flush(framer)

    def _end(self) -> None:
        if not self.is_complete:
            self._set_timer(0, None)
            self.is_complete = self.has_eof = True
            self.transport.release(self)
            self.wake()
