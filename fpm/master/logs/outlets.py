"""Ways to hand bytes to a log's destination without waiting for its reader."""

import contextlib
import os
import select
import socket
import stat
from typing import Protocol

from fpm.system.logfiles import open_log


class Outlet(Protocol):
    def send(self, lines: bytes) -> int:
        """Send a first part and return its length, or raise OSError if nothing can go now."""

    def close(self) -> None: ...


def open_outlet(target: str) -> Outlet:
    descriptor = open_log(target)
    mode = os.fstat(descriptor).st_mode
    if stat.S_ISSOCK(mode):
        return _Socket(descriptor)
    return _File(descriptor) if stat.S_ISREG(mode) else _Pipe(descriptor)


def _atomic_part(lines: bytes) -> bytes:
    """Whole lines, few enough that another process's write cannot land among them."""
    return lines[: lines.rfind(b"\n", 0, select.PIPE_BUF) + 1 or select.PIPE_BUF]


class _File:
    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor

    def send(self, lines: bytes) -> int:
        return os.write(self._descriptor, lines)

    def close(self) -> None:
        with contextlib.suppress(OSError):  # NFS reports a full disk as late as this
            os.close(self._descriptor)


class _Pipe(_File):
    """A pipe, a terminal or another device."""

    def __init__(self, descriptor: int) -> None:
        # O_NONBLOCK on a duplicate would reach every process that shares the stream, so open
        # it afresh. Where it belongs to another user, the poll before each write must do.
        flags = os.O_WRONLY | os.O_NONBLOCK | os.O_NOCTTY
        with contextlib.suppress(OSError):
            private = os.open(f"/proc/self/fd/{descriptor}", flags)
            os.close(descriptor)
            descriptor = private
        super().__init__(descriptor)
        self._room = select.poll()
        self._room.register(descriptor, select.POLLOUT)

    def send(self, lines: bytes) -> int:
        if not self._room.poll(0):
            raise BlockingIOError
        return super().send(_atomic_part(lines))


class _Socket:
    """A socket, as systemd gives for the journal."""

    def __init__(self, descriptor: int) -> None:
        self._socket = socket.socket(fileno=descriptor)

    def send(self, lines: bytes) -> int:
        return self._socket.send(_atomic_part(lines), socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)

    def close(self) -> None:
        self._socket.close()


class SyslogOutlet:
    """One datagram a line. The standard library's clients block when the daemon stalls."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
        if code := self._socket.connect_ex(path):
            self.close()
            raise OSError(code, os.strerror(code), path)

    def send(self, lines: bytes) -> int:
        line, newline, _ = lines.partition(b"\n")
        self._socket.sendto(line, self._path)  # by path, to find a daemon that has restarted
        return len(line) + len(newline)

    def close(self) -> None:
        self._socket.close()
