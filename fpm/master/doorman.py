"""Watching a pool's listeners, and taking into the queue what no worker has accepted."""

import asyncio
import contextlib
import os
import select
from collections.abc import Iterable, Iterator
from itertools import islice
from math import inf
from time import monotonic

from fpm.ipc.handoff import Handoff, Parcel
from fpm.ipc.scoreboard import AVAILABLE, SERVED, Scoreboard
from fpm.master.logs.error_log import pool_log
from fpm.master.queue import TICK, Queue
from fpm.master.sockets import Door
from fpm.master.timer import Timer
from fpm.system.descriptors import await_events, borrowed_socket
from fpm.wire.entrance import Entrance

# Workers that finish more requests a second than this clear a backlog faster than the master
# could pass it to them. So it looks less often, and leaves them a backlog for a while.
_BRISK_RATE = 1000
_BRISK_TICK = 0.025
_BRISK_PATIENCE = 0.1
_SHORTAGE_PAUSE = 0.1
_BATCH = 256


class Doorman:
    def __init__(self, queue: Queue, scoreboard: Scoreboard) -> None:
        self.doors: list[Door] = []
        self._queue = queue
        self._scoreboard = scoreboard
        self._log = pool_log(queue.settings.name)
        self._entrances: dict[Door, Entrance] = {}
        self._ticker = Timer(self._tick)
        self._epoll = select.epoll()
        self._served = self._ticked_at = self._warned_at = 0.0
        self._standing_since = inf
        self._is_armed = False

    def watch(self, doors: list[Door]) -> None:
        for door in self.doors:
            self._epoll.unregister(door.listener.socket)
        self.doors = doors
        self._log = pool_log(self._queue.settings.name)  # a reload can rename the pool
        self._entrances = {door: Entrance(door.endpoint) for door in doors}
        for door in doors:
            self._epoll.register(door.listener.socket, select.EPOLLIN)
        self._arm(True)

    def shut(self, door: Door) -> None:
        """Refuse new connections at a door that is no longer watched, and serve its backlog."""
        self._queue.admit(self._arrivals(door, Entrance(door.endpoint), door.listener.shut()))

    def close(self) -> None:
        self._arm(False)
        self._ticker.cancel()
        self._epoll.close()

    def _arm(self, wanted: bool) -> None:
        """Either wait for a first connection, or tick while there is traffic."""
        if wanted != self._is_armed:
            self._is_armed = wanted
            loop = asyncio.get_running_loop()
            if wanted:
                loop.add_reader(self._epoll, self._on_first_connection)
            else:
                loop.remove_reader(self._epoll)

    def _on_first_connection(self) -> None:
        self._arm(False)
        self._served, self._ticked_at = sum(self._scoreboard.column(SERVED)[1:]), monotonic()
        has_free_worker = any(self._scoreboard.column(AVAILABLE))
        self._ticker.set(self._ticked_at + (TICK if has_free_worker else 0))

    def _tick(self) -> None:
        now = monotonic()
        served = sum(self._scoreboard.column(SERVED)[1:])
        is_brisk = served - self._served > max((now - self._ticked_at) * _BRISK_RATE, 2)
        self._served, self._ticked_at = served, now
        waiting = [
            door
            for door in self.doors
            if await_events(door.listener.socket.fileno(), select.POLLIN)
        ]
        self._standing_since = min(self._standing_since, now) if waiting else inf
        delay = _BRISK_TICK if is_brisk else TICK
        if not is_brisk or now - self._standing_since >= _BRISK_PATIENCE:
            self._standing_since = inf
        else:
            waiting = [door for door in waiting if door.is_for_pages]
        try:
            for door in waiting:
                accepted = islice(iter(door.listener.accept, None), _BATCH)
                self._queue.admit_some(self._arrivals(door, self._entrances[door], accepted))
        except OSError as error:
            self._warn(f"the master cannot take connections: {error.strerror}")
            delay = _SHORTAGE_PAUSE
        if waiting or is_brisk:
            self._ticker.set(now + delay)
        else:
            self._arm(True)

    def _arrivals(
        self, door: Door, entrance: Entrance, accepted: Iterable[int]
    ) -> Iterator[Handoff]:
        endpoint = door.endpoint
        for descriptor in accepted:
            origin = None
            with contextlib.suppress(OSError), borrowed_socket(descriptor) as sock:
                peer = sock.getpeername()
                if (origin := entrance.admit(peer)) is None:
                    self._warn(entrance.explain_refusal(peer))
            if origin is None:
                os.close(descriptor)
                continue
            parcel = Parcel(
                endpoint.protocol,
                endpoint.has_proxy_header,
                (origin.client_host, origin.client_port, origin.server_host, origin.server_port),
                monotonic() + (self._queue.settings.request_read_timeout or inf),
                awaits_page=door.is_for_pages,
            )
            yield Handoff(parcel, descriptor)

    def _warn(self, text: str) -> None:
        if not self._warned_at or monotonic() - self._warned_at > 60:
            self._warned_at = monotonic()
            self._log.warning("%s", text)
