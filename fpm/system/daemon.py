"""Running in the background, for init systems that expect a fork and a pid file."""

import contextlib
import fcntl
import os
import signal
import stat
import sys
from collections.abc import Callable
from typing import NoReturn


def daemonize() -> Callable[[int], None]:
    """Carry on in a new session, and return a function that reports how the start went.

    The original process waits for that exit code, or for the daemon's death, so that errors
    reach the terminal and the shell. 0 means ready, and sends the standard streams to
    /dev/null unless they are files. Only the first report counts.
    """
    _flush_standard_streams()
    reader, writer = os.pipe()
    if daemon := os.fork():
        os.close(writer)
        _await_report(daemon, reader)
    os.close(reader)
    os.setsid()
    reported = False

    def report(exit_code: int) -> None:
        nonlocal reported
        if reported:
            return
        reported = True
        _flush_standard_streams()
        if exit_code == 0:
            _leave_terminal()
        with contextlib.suppress(BrokenPipeError):
            os.write(writer, bytes([exit_code]))
        os.close(writer)

    return report


def _flush_standard_streams() -> None:
    for stream in filter(None, (sys.stdout, sys.stderr)):
        stream.flush()


def _await_report(daemon: int, reader: int) -> NoReturn:
    for interruption in (signal.SIGINT, signal.SIGTERM):  # so that Ctrl-C ends a slow start
        signal.signal(interruption, lambda number, _: os.kill(daemon, number))
    if report := os.read(reader, 1):
        os._exit(report[0])
    exit_code = os.waitstatus_to_exitcode(os.waitpid(daemon, 0)[1])
    os._exit(exit_code if exit_code >= 0 else 128 - exit_code)


def _leave_terminal() -> None:
    # Logs hold copies of the streams, and a caller that reads a pipe waits for the last copy.
    # A regular file keeps nobody waiting, and may be a log in its own right.
    streams = [each for each in map(os.fstat, (1, 2)) if not stat.S_ISREG(each.st_mode)]
    null = os.open(os.devnull, os.O_RDWR)
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):  # the listing's own descriptor has been closed
            status = os.fstat(descriptor)
            if descriptor == 0 or any(os.path.samestat(status, each) for each in streams):
                os.dup2(null, descriptor, inheritable=descriptor <= 2)
    os.close(null)


class PidFileError(OSError):
    """The pid file cannot be written, or belongs to a running master."""


class PidFile:
    """Locked while its master lives, so neither a stale file nor a reused pid blocks a start."""

    def __init__(self, path: str) -> None:
        self.path = os.path.abspath(path)
        self._descriptor: int | None = None

    def write(self) -> None:
        try:
            while self._descriptor is None:
                self._descriptor = self._lock()
            os.ftruncate(self._descriptor, 0)
            os.pwrite(self._descriptor, b"%d\n" % os.getpid(), 0)
        except OSError as error:
            self.remove()
            cause = error.strerror or error
            raise PidFileError(f"cannot write the pid file {self.path}: {cause}") from None

    def remove(self) -> None:
        if self._descriptor is None:
            return
        with contextlib.suppress(OSError):
            if self._names(self._descriptor):
                os.unlink(self.path)
        os.close(self._descriptor)
        self._descriptor = None

    def _lock(self) -> int | None:
        """Open and lock the file. None if its last holder removed it in between."""
        if os.path.lexists(self.path) and not stat.S_ISREG(os.lstat(self.path).st_mode):
            raise OSError("it is not a regular file")
        descriptor = os.open(self.path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o644)
        with open(descriptor, "rb") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                holder = file.read(20).decode(errors="replace").strip()
                raise OSError(f"fpm is already running with pid {holder}") from None
            return os.dup(descriptor) if self._names(descriptor) else None

    def _names(self, descriptor: int) -> bool:
        try:
            return os.path.samestat(os.lstat(self.path), os.fstat(descriptor))
        except FileNotFoundError:
            return False
