"""A log that keeps, and past a limit drops, what its destination cannot take yet."""

import asyncio
import contextlib
import time
from collections.abc import Callable

from fpm.master.logs.outlets import Outlet, open_outlet

BUFFER_LIMIT = 1 << 20
_LARGEST_SEND = 1 << 16
_FIRST_RETRY = 0.005
_LONGEST_RETRY = 1.0
_CLOSE_DEADLINE = 0.5


def _plain_notice(text: str) -> bytes:
    return f"fpm: {text}\n".encode()


class LogFile:
    """Takes whole lines. `format_notice` makes a line of this log from a report of lost ones."""

    def __init__(
        self,
        target: str,
        format_notice: Callable[[str], bytes] = _plain_notice,
        opener: Callable[[str], Outlet] = open_outlet,
    ) -> None:
        self.target = target
        self._format_notice = format_notice
        self._outlet: Outlet | None = opener(target)
        self._buffer = bytearray()
        self._dropped_lines = 0
        self._dropped_bytes = 0
        self._trouble = ""
        self._retry: asyncio.TimerHandle | None = None
        self._retry_delay = _FIRST_RETRY

    def write(self, lines: bytes) -> None:
        if self._outlet is None:
            return
        self._send()
        # Dropping goes on until the buffer is empty, so that a stall leaves one marked gap.
        if self._dropped_bytes or len(self._buffer) >= BUFFER_LIMIT:
            self._drop(lines)
        else:
            self._buffer += lines
            self._send()
        self._retry_later()

    def hand_over(self, successor: "LogFile") -> None:
        """Close without waiting. A new log of the same target takes on the unsent lines."""
        if self._outlet is None:
            return
        self._send()
        if successor.target == self.target:
            successor._buffer += self._buffer
        else:
            self._drop(self._buffer)
        successor._dropped_lines += self._dropped_lines
        successor._dropped_bytes += self._dropped_bytes
        successor._trouble = self._trouble
        self._buffer.clear()
        self._dropped_lines = self._dropped_bytes = 0
        self.close()
        successor._send()
        successor._retry_later()

    def close(self) -> None:
        """Give a slow reader a moment to take the rest, which is the one time that this waits."""
        if self._outlet is None:
            return
        deadline = time.monotonic() + _CLOSE_DEADLINE
        self._send()
        while self._buffer and time.monotonic() < deadline:
            time.sleep(_FIRST_RETRY)
            self._send()
        if self._retry:
            self._retry.cancel()
        self._outlet.close()
        self._outlet = None

    def _send(self) -> None:
        while self._outlet and (self._buffer or self._dropped_bytes):
            if not self._buffer:
                self._report_loss()
            end = self._buffer.rfind(b"\n", 0, _LARGEST_SEND) + 1 or _LARGEST_SEND
            try:
                sent = self._outlet.send(bytes(self._buffer[:end]))
            except OSError as error:
                stalled = isinstance(error, BlockingIOError)
                self._trouble = "its reader did not keep up" if stalled else str(error.strerror)
                return
            del self._buffer[:sent]
            self._retry_delay = _FIRST_RETRY

    def _drop(self, lines: bytes | bytearray) -> None:
        self._dropped_lines += lines.count(b"\n")
        self._dropped_bytes += len(lines)

    def _report_loss(self) -> None:
        amount = f"{self._dropped_lines} lines ({self._dropped_bytes} bytes)"
        self._buffer += self._format_notice(f"dropped {amount} of this log: {self._trouble}")
        self._dropped_lines = self._dropped_bytes = 0

    def _retry_later(self) -> None:
        """Use a timer rather than a watch, since no event says that a disk has room again."""
        if self._buffer and not self._retry:
            with contextlib.suppress(RuntimeError):  # with no loop, the next write tries again
                loop = asyncio.get_running_loop()
                self._retry = loop.call_later(self._retry_delay, self._on_retry)

    def _on_retry(self) -> None:
        self._retry = None
        self._retry_delay = min(self._retry_delay * 2, _LONGEST_RETRY)
        self._send()
        self._retry_later()


def replace_log(
    earlier: LogFile | None, target: str, format_notice: Callable[[str], bytes] = _plain_notice
) -> LogFile | None:
    """Open a target, or none for "", in place of a log. On OSError that log stays open."""
    successor = LogFile(target, format_notice) if target else None
    if earlier is not None and successor is not None:
        earlier.hand_over(successor)
    elif earlier is not None:
        earlier.close()
    return successor
