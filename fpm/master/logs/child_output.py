"""What a child prints, relayed in whole lines so that children never interleave."""

import asyncio
import fcntl
import logging
import os
from collections.abc import Callable

from fpm.master.logs import error_log

LONGEST_LINE = 1 << 16  # a line is broken once it has grown this long without ending
_READ_SIZE = 1 << 13  # per turn of the loop, so that a chatty child cannot starve it


class _Stream:
    def __init__(self, name: str, relay: Callable[[str, bytes], None]) -> None:
        self._name = name
        self._relay = relay
        self._loop = asyncio.get_running_loop()
        self._unfinished = b""
        self._read_end, self.write_end = os.pipe()
        os.set_blocking(self._read_end, False)
        self._loop.add_reader(self._read_end, self._read, _READ_SIZE)

    @property
    def closed(self) -> bool:
        return self._read_end < 0

    def release_write_end(self) -> None:
        if self.write_end >= 0:
            os.close(self.write_end)
            self.write_end = -1

    def flush(self) -> None:
        if not self.closed:
            # One read takes all that the pipe can hold, and ends even if the child writes on.
            self._read(fcntl.fcntl(self._read_end, fcntl.F_GETPIPE_SZ))
            self._finish_line()

    def close(self) -> None:
        self.release_write_end()
        if not self.closed:
            self._finish_line()
            self._loop.remove_reader(self._read_end)
            os.close(self._read_end)
            self._read_end = -1

    def _read(self, size: int) -> None:
        try:
            data = os.read(self._read_end, size)
        except BlockingIOError:
            return
        if not data:
            self.close()
            return
        lines, newline, self._unfinished = (self._unfinished + data).rpartition(b"\n")
        if newline:
            self._relay(self._name, lines + newline)
        if len(self._unfinished) >= LONGEST_LINE:
            self._finish_line()

    def _finish_line(self) -> None:
        if self._unfinished:
            self._relay(self._name, self._unfinished + b"\n")
            self._unfinished = b""


class ChildOutput:
    """The pipes for one child's stdout and stderr, read on the running loop until they end."""

    def __init__(self, pool: str, decorate: bool) -> None:
        self.pid: int | None = None
        self._pool = pool
        relay = self._log_lines if decorate else error_log.relay
        self._streams: list[_Stream] = []
        try:
            for name in ("stdout", "stderr"):
                self._streams.append(_Stream(name, relay))
        except OSError:
            self.close()
            raise
        self.stdout, self.stderr = (stream.write_end for stream in self._streams)

    @property
    def closed(self) -> bool:
        return all(stream.closed for stream in self._streams)

    def release_write_ends(self) -> None:
        """Call this once the child has its copies, or the pipes will never end."""
        for stream in self._streams:
            stream.release_write_end()

    def flush(self) -> None:
        """Relay what has been written so far, an unfinished line included."""
        for stream in self._streams:
            stream.flush()

    def close(self) -> None:
        self.flush()
        for stream in self._streams:
            stream.close()

    def _log_lines(self, stream: str, lines: bytes) -> None:
        said = f"child {self.pid or '(starting)'} said into {stream}"
        messages = (f'{said}: "{text}"' for text in error_log.split_lines(lines))
        error_log.log_each(logging.WARNING, self._pool, messages)
