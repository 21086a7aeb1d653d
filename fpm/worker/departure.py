"""How a worker ends its service: by draining while the pool goes on, or at a stop."""

from __future__ import annotations

from functools import partial
from math import inf
from typing import TYPE_CHECKING

from fpm.ipc.messages import GOING_AWAY, SERVICE_RESTART
from fpm.ipc.scoreboard import AVAILABLE, DRAINING, HELD
from fpm.worker.connection import HEAD, WAITING, Connection
from fpm.worker.exiting import discard_output

if TYPE_CHECKING:
    from fpm.worker.switchboard import Switchboard

LAST_CALL = 1.0  # at a stop, for an idle connection to send one more request

_RETRY = 0.002
_STOP_TICK = 0.01
_CLOSING_HANDSHAKE = 1.0  # before the deadline, for WebSockets to close properly


class Departure:
    def __init__(self, board: Switchboard) -> None:
        self.deadline = inf
        self.is_over = False  # nothing is left that is worth waiting for
        self._board = board
        self._outgoing: dict[Connection, None] = {}
        self._has_master = True
        self._retire_websockets_at = inf
        self._close_code = SERVICE_RESTART

    def drain(self, deadline: float, keep_websockets: bool) -> None:
        board = self._board
        if not board.is_leaving:
            board.is_draining = True
            board.cells[AVAILABLE] = 0.0
            board.intake.close(keep_feed=False)
            self._outgoing = dict.fromkeys(board.connections.values())
        self._leave(deadline, deadline - _CLOSING_HANDSHAKE if keep_websockets else 0.0)

    def stop(self, deadline: float, has_master: bool) -> None:
        board = self._board
        self._has_master = has_master
        if not has_master:
            discard_output()
        self._close_code = GOING_AWAY
        board.intake.close(keep_feed=has_master and not board.is_draining)
        board.idle_limit = board.head_limit = LAST_CALL
        board.is_draining = board.is_draining and has_master
        self._leave(deadline, 0.0)
        for connection in board.connections.values():
            if connection.phase == HEAD:
                self.see_off(connection)

    def _leave(self, deadline: float, retire_websockets_at: float) -> None:
        board = self._board
        board.is_leaving = True
        board.cells[DRAINING] = 1.0
        self.deadline = min(self.deadline, deadline)
        self._retire_websockets_at = min(self._retire_websockets_at, retire_websockets_at)
        board.schedule(board.now)

    def see_off(self, connection: Connection) -> None:
        board = self._board
        if board.is_draining:
            self._outgoing[connection] = None
            board.schedule(board.now)
        else:
            connection.deadline = min(connection.deadline, board.now + LAST_CALL)
            board.sweep_by(connection.deadline)

    def proceed(self) -> None:
        board = self._board
        if board.is_draining:
            self._hand_on()
        if board.now >= self._retire_websockets_at:
            # At a stop, more may yet begin.
            self._retire_websockets_at = inf if board.is_draining else board.now + LAST_CALL / 4
            for exchange in board.running:
                board.notify(partial(exchange.on_retirement, self._close_code))
        if board.now >= self.deadline:
            self._cut_short()
            return
        awaits_master = self._has_master and not board.is_draining and board.master_cells[HELD]
        if awaits_master:
            board.schedule(board.now + _STOP_TICK)
        elif not board.connections and len(board.running) == len(board.abandoned):
            self._conclude()
        board.schedule(min(self.deadline, self._retire_websockets_at))

    def _hand_on(self) -> None:
        board = self._board
        for connection in list(self._outgoing):
            can_move = connection.phase <= WAITING and not connection.is_gone
            if can_move and (connection.outbox is not None or not board.hand_on(connection)):
                board.schedule(board.now + _RETRY)
                return
            del self._outgoing[connection]

    def _cut_short(self) -> None:
        board = self._board
        unfinished = [exchange for exchange in board.running if exchange not in board.abandoned]
        if unfinished:
            board.post.channel.log("warning", f"cut {len(unfinished)} request(s) at the deadline")
        for exchange in unfinished:
            board.abandon(exchange, 503)
        for connection in list(board.connections.values()):
            connection.sever()
        self._conclude()

    def _conclude(self) -> None:
        self._board.intake.close(keep_feed=False)
        self.deadline = self._retire_websockets_at = inf
        self.is_over = True
        self._board.wake_watchdog()
