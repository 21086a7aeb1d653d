"""Keeping long-lived connections spread evenly over workers that never run out of room."""

from fpm.ipc.scoreboard import AVAILABLE, CONNECTIONS, POLLED_AT, Scoreboard

_SLACK = 2  # connections, beside an eighth, by which a worker may lead the lightest
_PATIENCE = 0.15  # for a lighter worker to show that its event loop still runs


class Balance:
    def __init__(self, scoreboard: Scoreboard, index: int) -> None:
        self._scoreboard = scoreboard
        self._index = index
        self._first_left_at = self._last_left_at = 0.0
        self._stalled: dict[int, float] = {}  # row -> the poll after which it went quiet

    def should_leave_to_others(self, connections: int, is_crowded: bool, now: float) -> bool:
        if connections <= _SLACK and not is_crowded:
            return False
        column = self._scoreboard.column
        peers = zip(column(AVAILABLE), column(CONNECTIONS), column(POLLED_AT), strict=False)
        lighter = {
            index: polled_at
            for index, (is_available, held, polled_at) in enumerate(peers)
            if is_available
            and index != self._index
            and held + (0 if is_crowded else _SLACK + held // 8) < connections
            and self._stalled.get(index) != polled_at
        }
        if not lighter:
            return False
        if now - self._last_left_at > _PATIENCE:
            self._first_left_at = now
        self._last_left_at = now
        if now - self._first_left_at > _PATIENCE:
            self._stalled |= {row: at for row, at in lighter.items() if at < self._first_left_at}
            self._first_left_at = now
        return True
