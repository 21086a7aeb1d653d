"""The limits on a request's time and on a worker's memory, as the watchdog applies them."""

from dataclasses import dataclass
from math import inf
from typing import Literal

from fpm.gateway.exchange import Exchange
from fpm.ipc.messages import Due, Leaving, Slow, TimedOut
from fpm.system.processes import own_private_memory
from fpm.worker.connection import Connection
from fpm.worker.stacks import main_stack, request_stack
from fpm.worker.switchboard import Switchboard

_MEMORY_INTERVAL = 1.0
_CHECKS_PER_LIMIT = 8


@dataclass
class _Note:
    quiet_since: float
    progress: tuple[int, int] = (0, 0)  # bytes sent, and bytes of the body read
    is_logged_slow: bool = False


class Limits:
    def __init__(self, board: Switchboard) -> None:
        settings = board.post.settings
        self._board = board
        self._channel = board.post.channel
        self._slow = settings.request_slowlog_timeout or inf
        self._terminate = settings.request_terminate_timeout or inf
        self._silence = settings.timeout or inf
        self._tracks_finished = settings.request_terminate_timeout_track_finished
        self._depth = settings.request_slowlog_trace_depth
        self._interval = min(self._slow, self._terminate, self._silence) / _CHECKS_PER_LIMIT
        self._notes: dict[Exchange, _Note] = {}
        self._has_stalled = False
        self._time_check_at = self._memory_check_at = 0.0
        self._memory_checked_poll = 0.0
        self._max_memory = self._memory_limit(settings.pm_max_memory)

    def check(self, now: float) -> float:
        """Apply what is due, and return when to be called again."""
        board = self._board
        if board.departure.is_over:
            return inf
        if now >= self._time_check_at:
            with board.baton:
                board.now = now
                self._time_check_at = min(self._check_requests(now), now + self._interval)
        # An event loop can block with no request in flight, so look at it now and then.
        idle_check_at = now + self._silence / 4 if board.streams_bodies else inf
        return min(self._time_check_at if board.running else idle_check_at, self._check_memory(now))

    def _check_requests(self, now: float) -> float:
        board = self._board
        notes, self._notes = self._notes, {}
        soonest = inf
        for exchange in list(board.running):
            if exchange not in board.abandoned and exchange.status != 101:
                note = self._notes[exchange] = notes.get(exchange) or _Note(exchange.began)
                soonest = min(soonest, self._check_request(exchange, note, now))
        if board.stalled_for(now) >= self._silence and not self._has_stalled:
            self._has_stalled = True
            self._channel.tell(TimedOut("timeout", main_stack(board, self._depth)))
            for exchange in set(board.running) - board.abandoned:
                board.abandon(exchange, 504)
            self._leave()
        return soonest

    def _check_request(self, exchange: Exchange, note: _Note, now: float) -> float:
        board = self._board
        slow_at = inf if note.is_logged_slow else exchange.began + self._slow
        if now >= slow_at:
            note.is_logged_slow, slow_at = True, inf
            self._channel.tell(Slow(exchange.began, request_stack(board, exchange, self._depth)))
        is_tracked = self._tracks_finished or not exchange.is_complete
        terminate_at = exchange.began + self._terminate if is_tracked else inf
        silent_at = (
            inf if board.streams_bodies else self._quiet_since(exchange, note, now) + self._silence
        )
        if now >= terminate_at:
            self._time_out(exchange, "request_terminate_timeout")
        elif now >= silent_at:
            self._time_out(exchange, "timeout")
        else:
            return min(slow_at, terminate_at, silent_at)
        return inf

    def _quiet_since(self, exchange: Exchange, note: _Note, now: float) -> float:
        body = self._board.running[exchange]
        progress = (exchange.sent, 0 if body is None else body.position())
        assert isinstance(exchange.transport, Connection)
        if progress != note.progress or exchange.transport.is_awaiting_room:
            note.progress, note.quiet_since = progress, now
        return note.quiet_since

    def _time_out(
        self, exchange: Exchange, directive: Literal["timeout", "request_terminate_timeout"]
    ) -> None:
        board = self._board
        self._channel.tell(TimedOut(directive, request_stack(board, exchange, self._depth)))
        is_stuck = board.stalled_for(board.now) >= self._terminate / 2
        board.abandon(exchange, 504)
        if is_stuck or len(board.abandoned) >= board.capacity:
            self._leave()
        else:
            self._channel.tell(Due("timeout"))

    def _leave(self) -> None:
        """There is no capacity to preserve, so go without waiting for a successor."""
        board = self._board
        self._channel.tell(Leaving())
        board.departure.drain(board.now + (board.post.stop_timeout or inf), keep_websockets=False)

    def _memory_limit(self, limit: int) -> float:
        if not limit:
            return inf
        if (fresh := own_private_memory()) > limit:
            self._channel.log(
                "warning",
                f"a fresh worker already has {fresh >> 20}M of private memory, which is over "
                "pm.max_memory; it is recycled once it has grown by a quarter",
            )
            return fresh * 1.25
        return limit

    def _check_memory(self, now: float) -> float:
        board = self._board
        has_worked = board.running or board.now != self._memory_checked_poll
        if self._max_memory == inf or not has_worked:
            return inf
        if now >= self._memory_check_at:
            self._memory_check_at = now + _MEMORY_INTERVAL
            self._memory_checked_poll = 0.0 if board.running else board.now
            if own_private_memory() > self._max_memory:
                self._max_memory = inf
                self._channel.tell(Due("max_memory"))
        return self._memory_check_at
