"""Lifecycle events as JSON lines, for programs to read."""

import json
import time

from fpm.master.logs.log_file import LogFile, replace_log


def _line(type: str, pool: str | None, slot: int | None, pid: int | None, reason: str) -> bytes:
    ts = round(time.time(), 6)
    event = {"ts": ts, "type": type, "pool": pool, "slot": slot, "pid": pid, "reason": reason}
    return json.dumps(event).encode() + b"\n"


def _loss_line(reason: str) -> bytes:
    return _line("events_dropped", None, None, None, reason)


class EventLog:
    """`ts` is in seconds since the epoch. It is off until it is given a target."""

    def __init__(self) -> None:
        self._file: LogFile | None = None

    def open(self, target: str) -> None:
        """Also after a rotation. "" turns it off. On OSError the old file stays in use."""
        self._file = replace_log(self._file, target, _loss_line)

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

    def close(self) -> None:
        if self._file:
            self._file.close()
