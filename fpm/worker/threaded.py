"""The WSGI worker with `threads`: the main thread polls, and the others run the app."""

import threading
from io import BytesIO
from queue import SimpleQueue
from typing import IO

from fpm.gateway.exchange import Exchange
from fpm.gateway.wsgi import WsgiExchange, WsgiGateway
from fpm.ipc.scoreboard import POLLED_AT
from fpm.worker.connection import Connection
from fpm.worker.post import Post
from fpm.worker.switchboard import MAX_EVENTS, Switchboard

Job = tuple[Connection, WsgiExchange, IO[bytes]]

_UNWIND_SECONDS = 1.0  # for a request that was cut off to notice, and run its close()


class ThreadedWorker(Switchboard):
    def __init__(self, post: Post, gateway: WsgiGateway) -> None:
        super().__init__(post, capacity=post.settings.threads)
        self._gateway = gateway
        self._jobs: SimpleQueue[Job | None] = SimpleQueue()
        # Kept back during a turn, or their threads would take the GIL at each of its reads.
        self._starting: list[Job] | None = None
        self._runners: dict[Exchange, int] = {}
        self._threads = [
            threading.Thread(target=self._work, name=f"fpm-{number}", daemon=True)
            for number in range(self.capacity)
        ]
        for thread in self._threads:
            thread.start()

    def run(self) -> None:
        while True:
            with self.baton:
                if self.departure.is_over:
                    break
                timeout = self.seconds_to_tick()
                self.is_asleep = True
            events = self.epoll.poll(timeout, MAX_EVENTS)
            with self.baton:
                self.is_asleep = False
                if self.is_watchdog_dozing:
                    self.wake_watchdog()  # first, since a request may never give the GIL back
                self.end_batch()
                self._starting = []
                self.turn(events)
                starting, self._starting = self._starting, None
                # While requests wait, this thread is sure to be back soon to send the batch.
                self.is_batching = bool(self.waiting) and self.may_batch and not self.is_slow
                self.cells[POLLED_AT] = self.now
                for job in starting:
                    self._jobs.put(job)
        for _ in self._threads:
            self._jobs.put(None)
        for thread in self._threads:
            thread.join(_UNWIND_SECONDS / len(self._threads))

    def start(self, connection: Connection) -> None:
        assert connection.request is not None
        exchange = WsgiExchange(connection.request, connection, self.now)
        body = self.begin(connection, exchange)
        job = (connection, exchange, BytesIO() if body is None else body.open())
        if self._starting is None:
            self._jobs.put(job)
        else:
            self._starting.append(job)

    def _work(self) -> None:
        thread = threading.get_ident()
        while (job := self._jobs.get()) is not None:
            connection, exchange, body = job
            self._runners[exchange] = thread
            self._gateway.serve(exchange, body)
            if connection.outbox is not None:
                connection.leave_to_finish()
            del self._runners[exchange]
            with self.baton:
                self.end(exchange)
                if self.is_full:
                    self.make_room(wake=False)
                if self.waiting:
                    self.waiting.start_oldest()  # here, which spares the main thread a wake-up
                elif self.is_batching:
                    self.end_batch()

    def runner_of(self, exchange: Exchange) -> object:
        return self._runners.get(exchange)
