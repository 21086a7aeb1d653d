"""A worker's connections and requests: which start now, which wait, and which go elsewhere.

The subclasses differ in how they run the app. Whichever thread acts here holds the baton, and
none holds it while the app runs, so the watchdog can step in behind a slow request.
"""

import os
import select
import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from math import inf
from time import monotonic
from typing import NamedTuple

from fpm.gateway.exchange import Exchange
from fpm.ipc.messages import Due, Level
from fpm.ipc.scoreboard import (
    AVAILABLE,
    CONNECTIONS,
    ENDED_AT,
    INFLIGHT,
    MASTER_ROW,
    WATCHDOG_DUE,
)
from fpm.system.descriptors import await_events
from fpm.system.logfiles import printable
from fpm.wire.errors import Refusal
from fpm.worker import parcels
from fpm.worker.access_format import measures_cpu
from fpm.worker.access_log import AccessLog
from fpm.worker.batch import Batch
from fpm.worker.connection import RUNNING, Connection
from fpm.worker.departure import Departure
from fpm.worker.intake import Intake
from fpm.worker.pace import SLOW_CALL
from fpm.worker.post import Post
from fpm.worker.spool import Body, SpoolSpace, WholeBody
from fpm.worker.stream import Stream
from fpm.worker.waiting_room import WaitingRoom

MAX_EVENTS = 128

_LONGEST_SLEEP = 86400.0
_WARNING_INTERVAL = 60.0


class Doze(NamedTuple):
    until: float
    wakes_on_events: bool


class Switchboard(ABC):
    streams_bodies = False  # whether the app is called before the body has arrived
    watchdog_interval = 0.005  # while the worker is active

    def __init__(self, post: Post, capacity: int) -> None:
        settings = post.settings
        self.post = post
        self.capacity = capacity
        self.baton = threading.RLock()
        self.epoll = select.epoll()
        self.handlers: dict[int, Callable[[int], object]] = {}  # for all but connections
        self.row = post.scoreboard.row(post.index)
        self.cells = self.row.cells
        self.master_cells = post.scoreboard.row(MASTER_ROW).cells
        self.protocols = post.protocols
        self.protocols.warn = lambda text: post.channel.log("warning", text)
        self.spool_space = SpoolSpace(post.scoreboard, self.row, settings.request_max_spool)
        self.page_paths = frozenset({settings.pm_status_path, settings.ping_path} - {""})
        self.access_log = None if post.access_log is None else AccessLog(post.access_log, post)

        self.connections: dict[int, Connection] = {}
        self.sending: set[Stream] = set()  # those with an outbox
        self.waiting = WaitingRoom(self)
        self.running: dict[Exchange, Body | None] = {}  # oldest first
        self.abandoned: set[Exchange] = set()  # cut off, though the app may still be at them
        self.batch = Batch()
        self.may_batch = not measures_cpu(settings)
        self.is_batching = False
        self.is_full = False
        self.is_slow = False  # going by the last few calls

        self.now = self.polled_at = monotonic()
        self.idle_limit = settings.keepalive_timeout or inf
        self.read_limit = self.head_limit = settings.request_read_timeout or inf
        self.write_limit = settings.request_write_timeout or inf
        self.max_head = settings.request_max_head or sys.maxsize
        self.tick_at = self._sweep_at = self.now

        self.is_asleep = False  # the main thread waits for events, and misses a new tick_at
        self.is_watchdog_dozing = False
        self.watchdog_alarm = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        self._alarm = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        self.epoll.register(self._alarm, select.EPOLLIN)
        self.handlers[self._alarm] = self._clear_alarm

        self.intake = Intake(self)
        self.departure = Departure(self)
        self.is_leaving = self.is_draining = self.has_abandoned = self.has_returned = False
        self._shown: Exchange | None = None
        self._due_at = settings.pm_max_requests or inf
        self._warned_at: dict[str, float] = {}

    @abstractmethod
    def start(self, connection: Connection) -> None:
        """Run the app on the connection's request, between `begin` and `end`."""

    def open(self) -> None:
        self.cells[ENDED_AT] = self.now = monotonic()
        self.make_room()

    # Events and timers

    def turn(self, events: list[tuple[int, int]]) -> None:
        self.now = self.polled_at = monotonic()
        self.handle(events)
        if self.now >= self.tick_at:
            self.tick()

    def handle(self, events: list[tuple[int, int]]) -> None:
        connections = self.connections
        for fd, mask in events:
            if fd in connections:
                connections[fd].on_event(mask)
            elif (handler := self.handlers.get(fd)) is not None:
                handler(mask)

    def end_batch(self) -> None:
        self.is_batching = False
        self.batch.send()

    def should_poll_again(self) -> bool:
        """Whether to stop taking from the feed, and look to this worker's own connections."""
        return self.is_full

    def seconds_to_tick(self) -> float:
        seconds = self.tick_at - monotonic()
        return 0.0 if seconds < 0 else seconds if seconds < _LONGEST_SLEEP else _LONGEST_SLEEP

    def schedule(self, at: float) -> None:
        if at < self.tick_at:
            self.tick_at = at
            if self.is_asleep:
                os.eventfd_write(self._alarm, 1)
            elif self.is_watchdog_dozing:
                self.wake_watchdog()

    def _clear_alarm(self, events: int) -> None:
        if await_events(self._alarm, select.POLLIN):
            os.eventfd_read(self._alarm)

    def wake_watchdog(self) -> None:
        self.is_watchdog_dozing = False
        self.cells[WATCHDOG_DUE] = monotonic()
        os.eventfd_write(self.watchdog_alarm, 1)

    def sweep_by(self, at: float) -> None:
        self._sweep_at = min(self._sweep_at, at)
        self.schedule(at)

    def tick(self) -> None:
        self.tick_at = inf
        if self.waiting:
            self.waiting.serve()
        if self.now >= self._sweep_at:
            self._sweep()
        if self.now >= self.intake.resume_at:
            self.intake.resume()
        if self.access_log is not None:
            self.schedule(self.access_log.flush_if_due(self.now))
        if self.is_leaving:
            self.departure.proceed()
        self.schedule(min(self._sweep_at, self.intake.resume_at))

    def _sweep(self) -> None:
        """Look at every deadline now and then, which costs less than a timer for each request."""
        shortest = min(self.idle_limit, self.head_limit, self.write_limit)
        soonest = self._sweep_at = self.now + shortest
        for connection in list(self.connections.values()):
            if (deadline := connection.next_deadline()) <= self.now:
                connection.expire()
            else:
                soonest = min(soonest, deadline)
        self._sweep_at = min(self._sweep_at, max(soonest, self.now + min(shortest / 8, 0.5)))

    # Connections

    def enrol(self, connection: Connection) -> None:
        connection.deadline = self.now + self.read_limit
        self.connections[connection.fd] = connection
        self.cells[CONNECTIONS] = len(self.connections)

    def forget(self, stream: Stream) -> None:
        connection = self.connections.pop(stream.fd)
        if self.waiting:
            self.waiting.pop(connection, None)
        self.cells[CONNECTIONS] = len(self.connections)
        if self.is_leaving:
            self.schedule(self.now)

    def on_idle(self, connection: Connection) -> None:
        if self.is_leaving:
            self.departure.see_off(connection)

    def hand_on(self, connection: Connection, awaits_page: bool = False) -> bool:
        since = self.waiting.get(connection, self.now)
        return parcels.send_away(connection, self.post.returns, since, awaits_page)

    # Requests

    def dispatch(self, connection: Connection) -> None:
        if self.is_draining and self.hand_on(connection):
            return
        if self.is_full:
            self.waiting.add(connection)
        else:
            self.start(connection)

    def begin(self, connection: Connection, exchange: Exchange) -> Body | None:
        """Count the request as running, and return its body so far."""
        request = exchange.request
        body: Body | None = connection.body
        if body is not None:
            connection.body = None
        elif request.body:
            body, request.body = WholeBody(request.body), b""  # or a batch would keep it alive
        connection.phase = RUNNING
        connection.exchange = exchange
        running = self.running
        running[exchange] = body
        if (count := len(running)) == 1:
            self._shown = exchange
            self.row.show_request(exchange.began, request.length, request.line)
        self.cells[INFLIGHT] = count
        if not self.is_full and count >= self.capacity:
            self.is_full = True
            self.cells[AVAILABLE] = 0.0
        if self.is_leaving and not self.is_draining:
            request.keep_alive = False
        return body

    def record(self, exchange: Exchange) -> None:
        """Count and log a response that is over."""
        if not (now := exchange.ended):
            self.now = now = monotonic()
        if self.abandoned and exchange in self.abandoned:
            return
        status = exchange.status
        seconds = now - exchange.began if status != 101 else 0.0
        served = self.row.count(status, seconds)
        if seconds > SLOW_CALL or self.is_slow:
            self.is_slow = self.waiting.pace.is_slow_after(seconds, served)
        if served >= self._due_at:
            self._due_at = inf
            self.post.channel.tell(Due("max_requests"))
        if self.access_log is not None:
            self.schedule(self.access_log.add(exchange, status, now))

    def end(self, exchange: Exchange) -> None:
        """The app has returned. The worker stays full until `make_room`."""
        self.now = exchange.ended = monotonic()
        connection: Connection = exchange.transport  # type: ignore[assignment]
        if not connection.held and connection.exchange is exchange:
            connection.move_on(exchange)
        running = self.running
        if (body := running.pop(exchange)) is not None:
            body.close()
        if not running:
            self._shown = None
            self.cells[ENDED_AT] = self.now
        elif exchange is self._shown:
            shown = self._shown = next(iter(running))
            self.row.show_request(shown.began, shown.request.length, shown.request.line)
        self.cells[INFLIGHT] = len(running)
        if self.is_leaving or self.abandoned:
            self.batch.send()  # while `record` can still tell that it was abandoned
            self.abandoned.discard(exchange)
            self.schedule(self.now)

    def make_room(self, wake: bool = True) -> None:
        """Without `wake`, the caller sees to those that wait."""
        self.is_full = len(self.running) >= self.capacity
        if not self.is_full and not self.is_draining:
            self.cells[AVAILABLE] = 1.0
            if self.intake.is_paused:
                self.intake.resume()
        if wake and self.waiting:
            self.schedule(self.now)

    def abandon(self, exchange: Exchange, status: int) -> None:
        """End a response in place of an app that has not. The watchdog may call this."""
        self.end_batch()
        connection = exchange.transport
        assert isinstance(connection, Connection)
        if connection.exchange is exchange:
            exchange.request.keep_alive = False
            exchange.fail(status)
            connection.sever()
            self.record(exchange)
        self.abandoned.add(exchange)
        self.has_abandoned = True

    def note_refusal(self, connection: Connection, refusal: Refusal) -> None:
        client = printable(connection.origin.client_host or "a unix socket")
        text = f"refused a request from {client} with {refusal.status}: {refusal}"
        if refusal.status == 503:
            self.warn_rarely(text, str(refusal))
        else:
            self.warn_rarely(text, str(refusal), "notice")
        if connection.exchange is None:
            self.row.count(refusal.status, 0.0)

    def warn_rarely(self, text: str, topic: str, level: Level = "warning") -> None:
        if self.now - self._warned_at.get(topic, -inf) > _WARNING_INTERVAL:
            self._warned_at[topic] = self.now
            self.post.channel.log(level, text)

    # What the watchdog asks of each kind of worker

    def look_in(self, now: float) -> None:  # noqa: B027
        """Step in if the main thread is held up."""

    def doze(self, is_quiet: bool) -> Doze | None:
        """How the watchdog may rest, or None if it should look in again soon.

        `is_quiet` says that there has been no poll since it last asked.
        """
        return Doze(inf, wakes_on_events=False) if is_quiet else None

    def stalled_for(self, now: float) -> float:
        """How long an event loop has been blocked."""
        return 0.0

    @abstractmethod
    def runner_of(self, exchange: Exchange) -> object:
        """The id of the thread, or the task, that is running the exchange."""

    def notify(self, callback: Callable[[], object]) -> None:
        """Run a callback that touches the app's side, on the thread where that is safe."""
        callback()
