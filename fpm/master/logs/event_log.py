"""Lifecycle events as JSON lines, for programs to read."""

import json
import time

from fpm.master.logs.log_file import LogFile


def _line(type: str, pool: str | None, slot: int | None, pid: int | None, reason: str) -> bytes:
    ts = round(time.time(), 6)
    event = {"ts": ts, "type": type, "pool": pool, "slot": slot, "pid": pid, "reason": reason}
    return json.dumps(event).encode() + b"\n"


def _loss_line(reason: str) -> bytes:
    return _line("events_dropped", None, None, None, reason)


class EventLog:
    """`ts` is in seconds since the epoch. An empty target turns the log off."""

    def __init__(self, target: str) -> None:
        self.target = target
        self._file = LogFile(target, _loss_line) if target else None

    def record(
        self,
        type: str,
        pool: str | None = None,
        slot: int | None = None,
        pid: int | None = None,
        reason: str = "",
    ) -> None:
        if self._file:
            self._file.write(_line(type, pool, slot, pid, reason))

    def reopen(self) -> None:
        if self._file:
            self._file.reopen()

    def close(self) -> None:
        if self._file:
            self._file.close()
