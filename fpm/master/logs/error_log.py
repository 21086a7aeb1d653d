"""The error log, in php-fpm's format, to stderr, a file or syslog."""

import logging
import os
import syslog
import time
from collections.abc import Iterable, Iterator
from typing import Any, cast

from fpm.master.logs.log_file import LogFile
from fpm.master.logs.outlets import SyslogOutlet
from fpm.system.logfiles import printable

NOTICE = 25
SYSLOG_SOCKET = "/dev/log"

# Each level's name, and its priority in syslog.
_LEVELS = {
    logging.CRITICAL: ("ALERT", syslog.LOG_ALERT),
    logging.ERROR: ("ERROR", syslog.LOG_ERR),
    logging.WARNING: ("WARNING", syslog.LOG_WARNING),
    NOTICE: ("NOTICE", syslog.LOG_NOTICE),
    logging.INFO: ("INFO", syslog.LOG_INFO),
    logging.DEBUG: ("DEBUG", syslog.LOG_DEBUG),
}
_LEVEL_NUMBERS = {name: number for number, (name, _) in _LEVELS.items()} | {"WARN": logging.WARNING}
_FACILITIES = {
    "kern": 0,
    "user": 1,
    "mail": 2,
    "daemon": 3,
    "auth": 4,
    "syslog": 5,
    "lpr": 6,
    "news": 7,
    "uucp": 8,
    "cron": 9,
    "authpriv": 10,
    "ftp": 11,
    **{f"local{index}": 16 + index for index in range(8)},
}
_LONGEST_SYSLOG_TEXT = 8000  # characters; daemons cut longer messages
_INDENT = "    "


class _Logger(logging.Logger):
    def notice(self, message: object, *args: object, **options: Any) -> None:
        self.log(NOTICE, message, *args, **options)


class PoolLog(logging.LoggerAdapter[_Logger]):
    def notice(self, message: object, *args: object, **options: Any) -> None:
        self.log(NOTICE, message, *args, **options)


def _wrap(start: str, message: str, limit: int) -> Iterator[str]:
    """Lines of at most `limit` characters. All but the first are indented, unlike any entry."""
    for line in message.rstrip("\n").split("\n"):
        line = start + printable(line)
        start = _INDENT
        width = max(limit, 2 * len(_INDENT)) if limit else len(line)
        yield line[:width]
        if len(line) > width:
            step = width - len(_INDENT)
            yield from (_INDENT + line[at : at + step] for at in range(width, len(line), step))


class _Destination:
    """A file, or the master's own streams."""

    def __init__(self, target: str, limit: int) -> None:
        self._limit = limit
        self._file = self._stdout = self._open(target or "/dev/stderr")
        if target in ("", "/dev/stderr", "/proc/self/fd/2"):
            self._stdout = LogFile("/dev/stdout")

    def _open(self, target: str) -> LogFile:
        return LogFile(target, self._format_notice)

    def _lines(self, level: int, pool: str, messages: Iterable[str]) -> Iterator[str]:
        start = f"[{time.strftime('%d-%b-%Y %H:%M:%S')}] {_LEVELS[level][0]}: {pool}"
        return (line for message in messages for line in _wrap(start, message, self._limit))

    def _format(self, level: int, pool: str | None, messages: Iterable[str]) -> bytes:
        lines = self._lines(level, f"[pool {printable(pool)}] " if pool else "", messages)
        return "".join(f"{line}\n" for line in lines).encode()

    def _format_notice(self, text: str) -> bytes:
        return self._format(logging.WARNING, None, [text])

    def write(self, level: int, pool: str | None, messages: Iterable[str]) -> None:
        self._file.write(self._format(level, pool, messages))

    def relay(self, stream: str, lines: bytes) -> None:
        (self._stdout if stream == "stdout" else self._file).write(lines)

    def hand_over(self, successor: "_Destination") -> None:
        self._file.hand_over(successor._file)
        self._stdout.hand_over(successor._stdout)

    def close(self) -> None:
        self._file.close()
        self._stdout.close()


class _Syslog(_Destination):
    def __init__(self, limit: int, ident: str, facility: int) -> None:
        self._ident = printable(ident)
        self._facility = facility
        super().__init__(SYSLOG_SOCKET, min(limit or _LONGEST_SYSLOG_TEXT, _LONGEST_SYSLOG_TEXT))

    def _open(self, target: str) -> LogFile:
        return LogFile(target, self._format_notice, SyslogOutlet)

    def _header(self, priority: int) -> str:
        now = time.strftime("%b %e %H:%M:%S")
        return f"<{self._facility << 3 | priority}>{now} {self._ident}[{os.getpid()}]: "

    def _lines(self, level: int, pool: str, messages: Iterable[str]) -> Iterator[str]:
        name, priority = _LEVELS[level]
        header, start = self._header(priority), f"[{name}] {pool}"
        return (header + line for text in messages for line in _wrap(start, text, self._limit))

    def relay(self, stream: str, lines: bytes) -> None:
        header = self._header(syslog.LOG_NOTICE)
        texts = split_lines(lines)
        wrapped = (f"{header}{line}\n" for text in texts for line in _wrap("", text, self._limit))
        self._file.write("".join(wrapped).encode())


class _Handler(logging.Handler):
    """Writes to stderr until it is configured. `logging` closes it when the master exits."""

    _destination: _Destination | None = None

    @property
    def destination(self) -> _Destination:
        if self._destination is None:
            self._destination = _Destination("", limit=0)
        return self._destination

    def switch_to(self, destination: _Destination) -> None:
        if self._destination:
            self._destination.hand_over(destination)
        self._destination = destination

    def emit(self, record: logging.LogRecord) -> None:
        try:
            level = max((each for each in _LEVELS if each <= record.levelno), default=logging.DEBUG)
            self.destination.write(level, getattr(record, "pool", None), [self.format(record)])
        except Exception:
            self.handleError(record)

    def close(self) -> None:
        if self._destination:
            self._destination.close()
            self._destination = None
        super().close()


_handler = _Handler()
log = cast(_Logger, logging.getLogger("fpm"))
log.__class__ = _Logger  # setLoggerClass would miss a logger that another module got first
log.propagate = False
log.setLevel(NOTICE)
log.addHandler(_handler)


def pool_log(name: str) -> PoolLog:
    """The error log, with `[pool NAME] ` before each entry."""
    return PoolLog(log, {"pool": name})


def configure_error_log(
    target: str, level: str, limit: int, syslog_ident: str, syslog_facility: str
) -> None:
    """Open, or open again, a file, "syslog", or stderr for "". On error nothing changes."""
    number = _LEVEL_NUMBERS.get(level.upper())
    if number is None:
        raise ValueError(f"there is no log level {level!r}")
    if target == "syslog":
        facility = _FACILITIES.get(syslog_facility.lower())
        if facility is None:
            raise ValueError(f"there is no syslog facility {syslog_facility!r}")
        _handler.switch_to(_Syslog(limit, syslog_ident, facility))
    else:
        _handler.switch_to(_Destination(target, limit))
    log.setLevel(number)


def close_error_log() -> None:
    """Flush with a short deadline, and go back to stderr."""
    _handler.close()


def log_each(level: int, pool: str, messages: Iterable[str]) -> None:
    """Write many entries at once, for far less than a logging call each."""
    if log.isEnabledFor(level):
        _handler.destination.write(level, pool, messages)


def relay(stream: str, lines: bytes) -> None:
    """Pass on whole lines from a child's "stdout" or "stderr", undecorated."""
    _handler.destination.relay(stream, lines)


def split_lines(lines: bytes) -> list[str]:
    """The text of each newline-ended line of a child's output."""
    return lines.decode(errors="backslashreplace").split("\n")[:-1]
