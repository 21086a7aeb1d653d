"""The ASGI worker: each request is a task, on a uvloop event loop.

Connections stay in fpm's own epoll, which the loop watches as one descriptor. So they are
accepted, framed, timed and handed on by the same code as for WSGI, and cost no transport object.
"""

import asyncio
import sys
import threading
from collections.abc import Callable
from math import inf
from time import monotonic

from fpm.gateway.asgi import AsgiExchange
from fpm.gateway.conversation import Conversation
from fpm.gateway.exchange import Exchange
from fpm.gateway.scope import AsgiApp, Scope, make_scope
from fpm.gateway.websocket import WebSocketExchange, asks_for_websocket
from fpm.ipc.scoreboard import AVAILABLE, POLLED_AT
from fpm.worker.batch import LONGEST_HOLD
from fpm.worker.connection import HEAD, Connection
from fpm.worker.post import Post
from fpm.worker.switchboard import MAX_EVENTS, Doze, Switchboard

_BLOCKED_AFTER = 0.05
# An app that blocks its loop for this long gets no batches for a while.
_HARMFUL_HOLD, _BATCH_PAUSE = 0.01, 1.0
_UNWIND_SECONDS = 1.0  # for cancelled tasks to clean up


class EventedWorker(Switchboard):
    streams_bodies = True
    watchdog_interval = 0.025

    def __init__(self, post: Post, app: AsgiApp, state: Scope) -> None:
        super().__init__(post, capacity=post.settings.max_concurrency or sys.maxsize)
        self._app = app
        self._state = state
        self._report = post.channel.log
        self._loop = asyncio.get_running_loop()
        self._over = asyncio.Event()
        self._timer: asyncio.TimerHandle | None = None
        self._timer_at = inf
        self._probed_at: float | None = None  # while the loop has yet to answer the watchdog
        self._answered_at = 0.0
        self._is_blocked = False
        self._held_since = 0.0
        self._batch_again_at = 0.0 if self.may_batch else inf

    async def run(self) -> None:
        self._loop.add_reader(self.epoll.fileno(), self._on_events)
        self._on_events()
        await self._over.wait()
        self._loop.remove_reader(self.epoll.fileno())
        tasks = [e.task for e in self.running if isinstance(e, Conversation) and e.task]
        if tasks:
            await asyncio.wait(tasks, timeout=_UNWIND_SECONDS)

    def _on_events(self) -> None:
        with self.baton:
            self.is_asleep = False
            if self.is_batching:
                self.end_batch()
            running = len(self.running)
            self.turn(self.epoll.poll(0, MAX_EVENTS))
            if len(self.running) > running + 1 and self.now > self._batch_again_at:
                self.is_batching, self._held_since = True, self.now
                self._loop.call_soon(self._after_first_steps)
            self.is_asleep = True
            self.cells[POLLED_AT] = self.now
            if self.is_watchdog_dozing:
                self.wake_watchdog()
            if self.tick_at < self._timer_at:
                self._set_timer()
            if self.departure.is_over:
                self._over.set()

    def _set_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._timer_at = self.tick_at
        # uvloop rounds to milliseconds, and a timer that fires early would spin.
        delay = self.seconds_to_tick()
        self._timer = self._loop.call_later(delay and delay + 0.001, self._on_timer)

    def _on_timer(self) -> None:
        self._timer, self._timer_at = None, inf
        self._on_events()

    def start(self, connection: Connection) -> None:
        request = connection.request
        assert request is not None
        scope = make_scope(request, self._state)
        exchange: Conversation
        if "upgrade" in request.layout.positions and asks_for_websocket(request):
            exchange = WebSocketExchange(request, connection, self.now)
            exchange.prepare(scope, self.post.settings)
            self.begin(connection, exchange)
        else:
            exchange = AsgiExchange(request, connection, self.now)
            if (body := self.begin(connection, exchange)) is not None:
                exchange.earlier_body = body.open()
                exchange.has_whole_body = not request.has_unread_body()
        exchange.has_eof = connection.has_eof
        exchange.task = self._loop.create_task(
            exchange.run(self._app, scope, self._report, self._finish)
        )

    def _finish(self, exchange: Exchange) -> None:
        with self.baton:
            self.end(exchange)
            if self.is_full:
                self.make_room()
            if self.is_batching and self.now - self._held_since > LONGEST_HOLD:
                self._send_batch()

    def _after_first_steps(self) -> None:
        with self.baton:
            self.now = monotonic()
            self._send_batch()
            self.is_batching = False

    def _send_batch(self) -> None:
        if self.batch and self.now - self._held_since > _HARMFUL_HOLD:
            self._batch_again_at = self.now + _BATCH_PAUSE
        self._held_since = self.now
        self.batch.send()

    def abandon(self, exchange: Exchange, status: int) -> None:
        super().abandon(exchange, status)
        assert isinstance(exchange, Conversation) and exchange.task is not None
        exchange.failure = exchange.failure or status
        self.notify(exchange.task.cancel)

    def notify(self, callback: Callable[[], object]) -> None:
        if not self._loop.is_closed():
            self._loop.call_soon_threadsafe(callback)

    def look_in(self, now: float) -> None:
        if self.departure.is_over:
            return
        if self._probed_at is None:
            is_known_alive = self.polled_at < self._answered_at > now - _BLOCKED_AFTER
            if not is_known_alive:
                self._probed_at = now
                self.notify(self._answer_probe)
        elif now - self._probed_at > _BLOCKED_AFTER:
            with self.baton:
                if self._probed_at is not None:
                    self._stand_in(now)

    def doze(self, is_quiet: bool) -> Doze | None:
        if self.departure.is_over:
            return Doze(inf, wakes_on_events=False)
        if not is_quiet or self._probed_at is not None:
            return None
        # An event that stays unread may mean that the loop has blocked since.
        return Doze(inf, wakes_on_events=True)

    def _answer_probe(self) -> None:
        with self.baton:
            self._probed_at, self._answered_at = None, monotonic()
            if self._is_blocked:
                self._is_blocked = False
                self.make_room()

    def _stand_in(self, now: float) -> None:
        """The loop is blocked. Pass on the connections that the app does not know of."""
        self.now = now
        self._is_blocked = self.is_slow = True
        self.cells[AVAILABLE] = 0.0
        self.intake.pause()
        self.end_batch()
        for stream in self.sending:
            stream.push()
        if self.waiting.should_share(self._probed_at or now):
            for fd, _ in self.epoll.poll(0):
                connection = self.connections.get(fd)
                if connection is not None and connection.phase == HEAD:
                    self.hand_on(connection)
            for connection in list(self.waiting):
                self.hand_on(connection)
        if self.is_leaving:
            self.departure.proceed()

    def stalled_for(self, now: float) -> float:
        probed_at = self._probed_at
        return 0.0 if probed_at is None else now - probed_at

    def runner_of(self, exchange: Exchange) -> object:
        assert isinstance(exchange, Conversation)
        if asyncio.current_task(self._loop) is exchange.task:
            return threading.main_thread().ident
        return exchange.task
