"""Where a worker's connections come from: the pool's listeners, and the master's feed."""

from __future__ import annotations

import errno
import os
import socket
import sys
from collections.abc import Callable
from functools import partial
from math import inf
from select import EPOLLIN, POLLRDHUP
from typing import TYPE_CHECKING

from fpm.ipc import handoff
from fpm.ipc.scoreboard import QUEUED
from fpm.system.descriptors import await_events, first_scarce_descriptor
from fpm.system.linux import EPOLLEXCLUSIVE
from fpm.wire.entrance import Entrance
from fpm.worker import parcels
from fpm.worker.balance import Balance
from fpm.worker.connection import LINGER_SECONDS, Connection

if TYPE_CHECKING:
    from fpm.worker.switchboard import Switchboard

_OUT_OF_RESOURCES = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)
_SHORTAGE_PAUSE = 0.1
_BALANCE_PAUSE = 0.002
_MAX_FROM_FEED = 256  # in one turn


class Intake:
    def __init__(self, board: Switchboard) -> None:
        post = board.post
        self.is_paused = True
        self.resume_at = inf
        self._board = board
        self._feed = post.feed
        self._listeners = [sock for sock, _ in post.listeners]
        self._sources: dict[int, Callable[[int], object]] = {
            self._feed.fileno(): self.take_from_feed
        } | {
            sock.fileno(): partial(self._accept, sock, Entrance(endpoint))
            for sock, endpoint in post.listeners
        }
        self._balance = Balance(post.scoreboard, post.index)
        self._takes_turns = board.capacity > 1 and not board.streams_bodies
        self._max_connections = post.settings.max_connections or sys.maxsize
        self._scarce_descriptor = first_scarce_descriptor()

    def resume(self) -> None:
        self.resume_at = inf
        if self.is_paused:
            self.is_paused = False
            for fd, handler in self._sources.items():
                self._board.epoll.register(fd, EPOLLIN | EPOLLEXCLUSIVE)
                self._board.handlers[fd] = handler

    def pause(self, seconds: float = inf) -> None:
        """Leave arrivals to the others, for a time or until the worker has room again."""
        self.resume_at = self._board.now + seconds
        self._board.schedule(self.resume_at)
        if not self.is_paused:
            self.is_paused = True
            for fd in self._sources:
                self._board.epoll.unregister(fd)
                del self._board.handlers[fd]

    def close(self, keep_feed: bool) -> None:
        self.pause()
        for sock in self._listeners:
            sock.close()
        self._listeners = []
        self._sources = {self._feed.fileno(): self.take_from_feed} if keep_feed else {}
        self.resume()

    def _has_room(self) -> bool:
        board = self._board
        if board.is_full:
            self.pause()
            return False
        is_crowded = len(board.connections) >= self._max_connections
        # An ASGI worker always has room, so the first to wake would take every connection.
        if (board.streams_bodies or is_crowded) and self._balance.should_leave_to_others(
            len(board.connections), is_crowded, board.now
        ):
            self.pause(_BALANCE_PAUSE)
            return False
        return True

    def _accept(self, listener: socket.socket, entrance: Entrance, events: int) -> None:
        board = self._board
        if board.master_cells[QUEUED] and self.take_from_feed():
            return
        if (board.is_full or board.connections) and not self._has_room():
            return
        try:
            # The public accept() builds a socket object, which costs more than the call itself.
            fd, peer = listener._accept()  # type: ignore[attr-defined]
        except BlockingIOError:
            # A unix listener that has been shut down stays readable, but gives no error.
            if await_events(listener.fileno(), POLLRDHUP):
                self._drop_listener(listener)
            return
        except OSError as error:
            if error.errno in _OUT_OF_RESOURCES:
                self._wait_out_shortage(error)
            elif error.errno == errno.EINVAL:
                self._drop_listener(listener)
            return
        origin = entrance.admit(peer)
        if origin is None:
            os.close(fd)
            board.warn_rarely(entrance.explain_refusal(peer), "allowed_clients")
            return
        os.set_blocking(fd, False)
        endpoint = entrance.endpoint
        connection = Connection(board, fd, origin, endpoint.protocol, endpoint.has_proxy_header)
        self._enrol(connection)
        if self._takes_turns and len(board.connections) > 1:
            # The kernel wakes the first in line, who would get every kept connection.
            board.epoll.unregister(listener)
            board.epoll.register(listener, EPOLLIN | EPOLLEXCLUSIVE)
        connection.on_event(EPOLLIN)

    def _drop_listener(self, listener: socket.socket) -> None:
        """The master has shut it down."""
        self.pause()
        del self._sources[listener.fileno()]
        self._listeners.remove(listener)
        listener.close()
        self.resume()

    def take_from_feed(self, events: int = EPOLLIN) -> bool:
        """Serve queued requests, which are older than any other. Say whether there was one."""
        board = self._board
        for taken in range(_MAX_FROM_FEED):
            if not self._sources or not self._has_room() or not self._has_spare_descriptors():
                return taken > 0
            if (arrival := handoff.receive(self._feed)) is None:
                return taken > 0
            self._adopt(arrival)
            if board.should_poll_again():
                break
        return True

    def _adopt(self, arrival: handoff.Handoff) -> None:
        board, parcel = self._board, arrival.parcel
        has_waited = board.now - parcel.since > handoff.PATIENCE
        if has_waited and await_events(arrival.connection, parcel.departure_events):
            arrival.close()
            return
        connection = parcels.unpack(board, arrival)
        self._enrol(connection)
        if connection.pending:
            parcels.take_up(connection, arrival)
        else:
            connection.on_event(EPOLLIN)

    def _enrol(self, connection: Connection) -> None:
        board = self._board
        board.enrol(connection)
        if (
            connection.fd >= self._scarce_descriptor
            or len(board.connections) > self._max_connections
        ):
            connection.is_surplus = True
            connection.deadline = board.now + LINGER_SECONDS
            board.sweep_by(connection.deadline)

    def _has_spare_descriptors(self) -> bool:
        """The kernel drops a passed descriptor that finds no free number."""
        spare = []
        try:
            for _ in range(2):
                spare.append(os.dup(self._feed.fileno()))
        except OSError as error:
            self._wait_out_shortage(error)
        for descriptor in spare:
            os.close(descriptor)
        return len(spare) == 2

    def _wait_out_shortage(self, error: OSError) -> None:
        self._board.warn_rarely(f"cannot take connections: {error.strerror}", "shortage")
        self.pause(_SHORTAGE_PAUSE)
