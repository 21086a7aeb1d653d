"""The requests that a worker has read but has no room for, and when they should go elsewhere."""

from __future__ import annotations

from itertools import islice
from math import inf
from typing import TYPE_CHECKING

from fpm.ipc.handoff import PATIENCE
from fpm.ipc.scoreboard import AVAILABLE, QUEUED, SERVED
from fpm.worker.connection import WAITING, Connection
from fpm.worker.pace import Pace

if TYPE_CHECKING:
    from fpm.worker.switchboard import Switchboard

SHARE_AFTER = 0.002  # a request that has waited this long goes to a worker that is free
QUEUE_AFTER = 0.05  # and after this long it joins the queue, which bounds its wait

_BRISK_QUEUE_AFTER = 0.5  # fast calls clear a backlog sooner than the master could move it
_CAUTIOUS_BATCH = 8


class WaitingRoom(dict[Connection, float]):
    """Each connection and since when it has waited, oldest first."""

    def __init__(self, board: Switchboard) -> None:
        self.pace = Pace(board.capacity)
        self._board = board
        queue_timeout = board.post.settings.queue_timeout or inf
        self._brisk_patience = min(_BRISK_QUEUE_AFTER, queue_timeout / 4)

    def add(self, connection: Connection) -> None:
        board = self._board
        connection.phase = WAITING
        connection.watch()
        self[connection] = board.polled_at
        board.schedule(board.now)

    def serve(self) -> None:
        """While any wait, this is called again within SHARE_AFTER."""
        board = self._board
        self.start_oldest()
        if self:
            self._share()
        if self:
            board.schedule(board.now + (SHARE_AFTER if board.is_full else 0))

    def start_oldest(self) -> None:
        """As many as the worker has room for."""
        board = self._board
        is_behind_queue = board.master_cells[QUEUED]
        if is_behind_queue and not board.is_slow and not board.is_full:
            board.intake.take_from_feed()  # or this worker's own connections would starve it
        if not (is_behind_queue and board.is_slow):
            for _ in range(len(self)):
                if board.is_full or not self:
                    break
                self._resume_oldest()
                if board.should_poll_again():
                    break

    def _share(self) -> None:
        board = self._board
        oldest, since = next(iter(self.items()))
        if self.should_share(since):
            count = None if board.is_slow or board.is_draining else _CAUTIOUS_BATCH
            for connection in list(islice(self, count)):
                if not board.hand_on(connection):
                    break
            if self and not board.is_full:
                self._resume_oldest()  # the master takes no more just now
        elif self.should_shed(since):
            board.hand_on(oldest)

    def _resume_oldest(self) -> None:
        connection = next(iter(self))
        has_waited = self._board.now - self.pop(connection) > PATIENCE
        if has_waited and connection.has_eof and connection.origin.client_host:
            connection.close()
        else:
            connection.resume()

    def should_share(self, since: float) -> bool:
        """Whether requests that have waited here since then are better off with the master."""
        board = self._board
        now, running = board.now, board.running
        is_held_up = running and now - next(reversed(running)).began > SHARE_AFTER
        if not (board.is_slow or is_held_up or board.is_draining):
            return now - since > self._brisk_patience
        if now - since > QUEUE_AFTER or board.is_draining:
            return True
        if board.is_slow and board.master_cells[QUEUED]:
            return True  # older requests come first
        if running:
            since = min(since, next(iter(running)).began)
        return now - since > SHARE_AFTER and self._is_another_free()

    def should_shed(self, since: float) -> bool:
        """Whether a worker with fast calls should pass on one connection, to spread its load."""
        board = self._board
        return (
            board.now - since > SHARE_AFTER
            and self.pace.allows_hand_off(board.cells[SERVED])
            and self._is_another_free()
        )

    def _is_another_free(self) -> bool:
        board = self._board
        return sum(board.post.scoreboard.column(AVAILABLE)) > board.cells[AVAILABLE]
