"""An exchange that runs as an asyncio task: what ASGI's HTTP and WebSocket scopes share."""

import asyncio
from collections.abc import Callable
from functools import lru_cache

from fpm.gateway.exchange import ClientGone, Exchange, Reporter
from fpm.gateway.scope import AsgiApp, Event, Scope
from fpm.wire.errors import BadResponse
from fpm.wire.response import ResponseHead, build_head, status_line

HIGH_WATER = 256 * 1024  # bytes that may wait, in either direction, before their source is held up

_SENDS_BETWEEN_YIELDS = 32


class Conversation(Exchange, eq=False, gc=True):
    task: asyncio.Task[None] | None = None
    has_eof: bool = False
    _change: asyncio.Event | None = None
    _sends: int = 0

    async def run(
        self, app: AsgiApp, scope: Scope, report: Reporter, done: Callable[[Exchange], None]
    ) -> None:
        try:
            await app(scope, self.receive, self.send)
            if not self.is_complete:
                self.conclude()
        except BaseException as error:
            is_cancelled = self.failure and isinstance(error, asyncio.CancelledError)
            is_cut_off = self.has_eof or self.transport.is_gone
            if not is_cancelled and not (is_cut_off and _is_disconnection(error)):
                self.report_error(report, error)
            self.fail(500)
        finally:
            done(self)
            if self._change is not None:
                self.on_eof()  # for a task of the app's that still waits in receive()

    async def receive(self) -> Event:
        raise NotImplementedError

    async def send(self, event: Event) -> None:
        raise NotImplementedError

    def conclude(self) -> None:
        """The app has returned before the exchange was complete."""
        raise NotImplementedError

    def on_eof(self) -> None:
        self.has_eof = True
        self.wake()

    def on_room(self) -> None:
        self.wake()

    def wake(self) -> None:
        if self._change is not None:
            self._change.set()

    async def next_change(self) -> None:
        if self._change is None:
            self._change = asyncio.Event()
        self._change.clear()
        await self._change.wait()

    async def pace(self) -> None:
        """Hold a sender back while the client lags, and let other tasks run while it does not."""
        self._sends += 1
        if not self._sends % _SENDS_BETWEEN_YIELDS:
            await asyncio.sleep(0)
        while self.transport.backlog > HIGH_WATER:
            await self.next_change()
        if self.transport.is_gone:
            raise ClientGone


def head_of(status: int, *headers: tuple[bytes, bytes]) -> ResponseHead:
    if not isinstance(status, int):
        raise BadResponse(f"the status must be an int: {status!r}")
    return build_head(status_line(status), headers)


# Most responses repeat the head of a recent one, which then needs no second check.
cached_head_of = lru_cache(maxsize=256)(head_of)


def _is_disconnection(error: BaseException) -> bool:
    """Frameworks pass on the news that the client left as errors of their own."""
    if isinstance(error, BaseExceptionGroup):
        return all(map(_is_disconnection, error.exceptions))
    return isinstance(error, ClientGone) or "Disconnect" in type(error).__name__
