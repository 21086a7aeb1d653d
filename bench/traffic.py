"""Open-loop load: requests leave on a timetable, whether or not earlier ones were answered."""

import asyncio
import math
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import NamedTuple

import httptools
import uvloop

Timetable = Iterable[tuple[float, bytes]]
"""Requests, each with its time in seconds from the start."""

NO_ANSWER = 0


class Reply(NamedTuple):
    number: int
    sent: float
    """Seconds from the start."""
    latency: float
    """Includes any wait for a free connection, so a stalled server cannot hide a stall."""
    status: int


def steady(
    rate: float, seconds: float, request: Callable[[int], bytes], start: float = 0
) -> Timetable:
    return ((start + n / rate, request(n)) for n in range(round(rate * seconds)))


def percentile(values: Iterable[float], rank: float) -> float:
    ordered = sorted(values)
    return ordered[math.ceil(len(ordered) * rank / 100) - 1]


class Connection(asyncio.Protocol):
    transport: asyncio.Transport

    def __init__(self) -> None:
        self.parser = httptools.HttpResponseParser(self)
        self.status: asyncio.Future[int] = asyncio.Future()

    def data_received(self, data: bytes) -> None:
        self.parser.feed_data(data)

    def on_message_complete(self) -> None:
        self.finish(self.parser.get_status_code())
        if not self.parser.should_keep_alive():
            self.transport.close()

    def connection_lost(self, exc: Exception | None) -> None:
        self.finish(NO_ANSWER)

    def finish(self, status: int) -> None:
        if not self.status.done():
            self.status.set_result(status)


class Client:
    """Sends each request once. Nothing is retried."""

    def __init__(self, port: int, connections: int | None, patience: float) -> None:
        self.port = port
        self.patience = patience
        self.kept = connections is not None
        self.idle: asyncio.Queue[Connection | None] = asyncio.Queue()
        for _ in range(connections or 0):
            self.idle.put_nowait(None)
        self.replies: list[Reply] = []
        self.stopped = threading.Event()
        self.start = time.monotonic()

    async def follow(self, timetable: Timetable) -> None:
        async with asyncio.TaskGroup() as tasks:
            for number, (due, request) in enumerate(timetable):
                await asyncio.sleep(self.start + due - time.monotonic())
                if self.stopped.is_set():
                    break
                tasks.create_task(self.record(number, request))
        while not self.idle.empty():
            if connection := self.idle.get_nowait():
                connection.transport.abort()

    async def record(self, number: int, request: bytes) -> None:
        sent = time.monotonic()
        status = NO_ANSWER
        with suppress(OSError):
            async with asyncio.timeout(self.patience):
                status = await self.exchange(request)
        self.replies.append(Reply(number, sent - self.start, time.monotonic() - sent, status))

    async def exchange(self, request: bytes) -> int:
        connection = await self.idle.get() if self.kept else None
        status = NO_ANSWER
        try:
            if connection is None or connection.transport.is_closing():
                connection = await self.connect()
            connection.status = asyncio.Future()
            connection.transport.write(request)
            status = await connection.status
            return status
        finally:
            if connection and (status == NO_ANSWER or not self.kept):
                connection.transport.abort()
            if self.kept:
                self.idle.put_nowait(connection)

    async def connect(self) -> Connection:
        loop = asyncio.get_running_loop()
        transport, connection = await loop.create_connection(Connection, "127.0.0.1", self.port)
        connection.transport = transport
        return connection


@contextmanager
def sending(
    port: int, timetable: Timetable, connections: int | None = 32, patience: float = 5
) -> Iterator[list[Reply]]:
    """Sends in the background. The list is complete once the block has ended.

    With `connections=None` each request has a connection of its own. A client gives up
    after `patience` seconds.
    """
    client = Client(port, connections, patience)
    with ThreadPoolExecutor(1) as thread:
        finished = thread.submit(uvloop.run, client.follow(timetable))
        try:
            yield client.replies
            finished.result()
        finally:
            client.stopped.set()


def send(
    port: int, timetable: Timetable, connections: int | None = 32, patience: float = 5
) -> list[Reply]:
    with sending(port, timetable, connections, patience) as replies:
        return replies
