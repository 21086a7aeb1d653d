"""The WSGI worker with one request at a time, which it runs on the main thread between polls."""

import threading
from collections import deque
from io import BytesIO
from math import inf
from time import monotonic

from fpm.gateway.exchange import Exchange
from fpm.gateway.wsgi import WsgiExchange, WsgiGateway
from fpm.ipc.scoreboard import POLLED_AT, QUEUED
from fpm.wire.base import SMALL_BODY
from fpm.worker.batch import LONGEST_HOLD
from fpm.worker.connection import Connection
from fpm.worker.lookout import Lookout
from fpm.worker.post import Post
from fpm.worker.stream import UNWATCHED
from fpm.worker.switchboard import MAX_EVENTS, Doze, Switchboard
from fpm.worker.waiting_room import QUEUE_AFTER, SHARE_AFTER

_SECOND_LOOK = 0.001


class InlineWorker(Switchboard):
    def __init__(self, post: Post, gateway: WsgiGateway) -> None:
        super().__init__(post, capacity=1)
        self._gateway = gateway
        self._line: deque[Connection] = deque()  # read in this turn, and about to run
        self._is_lining_up = False
        self._share_at = self._pause_at = 0.0
        self._is_overtaken = False  # the watchdog has polled since the main thread did
        self._overtaken: Exchange | None = None
        self._lookout = Lookout()

    def run(self) -> None:
        poll, baton = self.epoll.poll, self.baton
        baton.acquire()
        while not self.departure.is_over:
            timeout = self.seconds_to_tick()
            self.is_asleep = True
            baton.release()
            events = poll(timeout, MAX_EVENTS)
            baton.acquire()
            self.is_asleep = self._is_overtaken = False
            self.cells[POLLED_AT] = self.now = self.polled_at = now = monotonic()
            self._share_at = now + SHARE_AFTER
            if self.is_watchdog_dozing:
                self.wake_watchdog()
            if self.is_slow and self.master_cells[QUEUED]:
                self.intake.take_from_feed()
            if len(events) > 1 or self.is_slow:
                self._serve_together(events)
            else:
                self.handle(events)
            if self.now >= self.tick_at:
                self.tick()
        baton.release()

    def _serve_together(self, events: list[tuple[int, int]]) -> None:
        """Read them all, then run them, then answer them. Each step is faster in a row."""
        self.is_batching = self.may_batch and not self.is_slow
        self._pause_at = self.polled_at + LONGEST_HOLD
        self._is_lining_up = True
        self.handle(events)
        self._is_lining_up = False
        line = self._line
        self.now = monotonic()
        while line:
            if self.now > self._pause_at:
                self._pause()
            else:
                self.start(line.popleft())
        self.end_batch()
        if self.is_full:
            self.make_room()

    def start(self, connection: Connection) -> None:
        request = connection.request
        assert request is not None
        if self._is_lining_up:
            # Two kinds run at once: one from a listener or the feed, which must not be hoarded,
            # and one with a large body, while that is in the CPU's cache.
            if connection.interest == UNWATCHED:
                self.batch.send()
            elif request.length <= SMALL_BODY or self.now > self._pause_at:
                self._line.append(connection)
                return
        exchange = WsgiExchange(request, connection, self.now)
        body = self.begin(connection, exchange)
        self.baton.release()
        self._gateway.serve(exchange, BytesIO() if body is None else body.open())
        if connection.outbox is not None:
            connection.leave_to_finish()
        self.baton.acquire()
        if self.is_watchdog_dozing:
            self.wake_watchdog()
        self.end(exchange)
        if not self._line or self._is_lining_up:  # otherwise the next in line takes its place
            self.make_room()

    def _pause(self) -> None:
        """After many short calls in a row, answer them, and see if the rest should go elsewhere."""
        self.batch.send()
        self.now = monotonic()
        self._pause_at = self.now + LONGEST_HOLD
        if self.now <= self._share_at:
            return
        self._share_at = self.now + SHARE_AFTER
        if self._is_overtaken or self.waiting.should_share(self.polled_at):
            self._break_up_line()
        elif self.waiting.should_shed(self.polled_at) and self.hand_on(self._line[-1]):
            self._line.pop()

    def _break_up_line(self) -> None:
        while self._line:
            self.waiting.add(self._line.popleft())

    def should_poll_again(self) -> bool:
        if self.now <= self._share_at:
            return False
        return self.is_slow or self._is_overtaken or self.now - self.polled_at > QUEUE_AFTER

    def look_in(self, now: float) -> None:
        shown = self._shown
        if shown is None or now - shown.began < _SECOND_LOOK / 2:
            return
        if shown is not self._overtaken and (
            not self._lookout.confirms(shown, now - shown.began) or now - shown.began < SHARE_AFTER
        ):
            return
        with self.baton:
            if shown in self.running:
                self._overtaken = shown
                is_answered = shown.is_complete
                self.end_batch()
                if is_answered and not shown.transport.is_gone:
                    shown.transport.release(shown)  # the app is at work after its response
                self.is_slow = self._is_overtaken = True
                self._break_up_line()
                self.turn(self.epoll.poll(0, MAX_EVENTS))

    def doze(self, is_quiet: bool) -> Doze | None:
        if not self.running:
            return Doze(inf, wakes_on_events=False) if is_quiet and self.is_asleep else None
        # Behind a long call, wait for events in the main thread's place.
        if self._overtaken is self._shown:
            return Doze(self.tick_at, wakes_on_events=True)
        if self._lookout.suspect is self._shown:
            return Doze(monotonic() + _SECOND_LOOK, wakes_on_events=False)
        return None

    def runner_of(self, exchange: Exchange) -> object:
        return threading.main_thread().ident
