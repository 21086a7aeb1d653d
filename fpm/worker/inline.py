"""The WSGI worker with one request at a time, which it runs on the main thread between polls."""

import threading
from io import BytesIO
from math import inf
from time import monotonic

from fpm.gateway.exchange import Exchange
from fpm.gateway.wsgi import WsgiExchange, WsgiGateway
from fpm.ipc.scoreboard import POLLED_AT, QUEUED
from fpm.worker.batch import LONGEST_HOLD
from fpm.worker.connection import HEAD, Connection
from fpm.worker.lookout import Lookout
from fpm.worker.post import Post
from fpm.worker.switchboard import MAX_EVENTS, Doze, Switchboard
from fpm.worker.waiting_room import QUEUE_AFTER, SHARE_AFTER

_SECOND_LOOK = 0.001


class InlineWorker(Switchboard):
    def __init__(self, post: Post, gateway: WsgiGateway) -> None:
        super().__init__(post, capacity=1)
        self._gateway = gateway
        self._share_at = 0.0
        self._is_overtaken = False  # the watchdog has polled since the main thread did
        self._overtaken: Exchange | None = None
        self._lookout = Lookout()

    def run(self) -> None:
        poll, handlers, baton = self.epoll.poll, self.handlers, self.baton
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
            self.is_batching = len(events) > 1 and not self.is_slow
            pause_at = now + LONGEST_HOLD
            for fd, mask in events:
                if self.now > pause_at:
                    self.batch.send()
                    if self.now > self._share_at and self._shares_the_rest(events[-1][0]):
                        break
                    pause_at = self.now + LONGEST_HOLD
                if (handler := handlers.get(fd)) is not None:
                    handler(mask)
            if self.is_batching:
                self.end_batch()
            if self.now >= self.tick_at:
                self.tick()
        baton.release()

    def start(self, connection: Connection) -> None:
        assert connection.request is not None
        exchange = WsgiExchange(connection.request, connection, self.now)
        body = self.begin(connection, exchange)
        self.baton.release()
        self._gateway.serve(exchange, BytesIO() if body is None else body.open())
        if connection.outbox is not None:
            connection.leave_to_finish()
        self.baton.acquire()
        if self.is_watchdog_dozing:
            self.wake_watchdog()
        self.end(exchange)

    def _shares_the_rest(self, last_fd: int) -> bool:
        """After many short calls in a row, read what is left and let `tick` pass it on."""
        if self._is_overtaken:
            return True
        self._share_at = self.now + SHARE_AFTER
        if not self.waiting.should_share(self.polled_at):
            last = self.connections.get(last_fd)
            is_movable = last is not None and last.phase == HEAD and last.outbox is None
            if last is not None and is_movable and self.waiting.should_shed(self.polled_at):
                self.hand_on(last)
            return False
        self.end_batch()
        self.is_full = True
        self.handle(self.epoll.poll(0, MAX_EVENTS))
        self.make_room()
        return True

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
