"""Opening a log, and making text safe to write in one."""

import errno
import fcntl
import os
import re

from fpm.system.guarded_open import guarded_open

_STANDARD_STREAMS = {"-": 1, "/dev/stdout": 1, "/dev/stderr": 2}
_OWN_DESCRIPTOR = re.compile(r"/(?:proc/self|dev)/fd/([0-9]{1,9})")
# Controls, line and paragraph separators, overrides of text direction, and lone surrogates.
_UNSAFE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]+")


def open_log(target: str) -> int:
    """Return a new descriptor that appends to `target`.

    The process's own streams are duplicated, since only their owner may reopen them.
    """
    own = _OWN_DESCRIPTOR.fullmatch(target)
    descriptor = int(own[1]) if own else _STANDARD_STREAMS.get(target)
    if descriptor is not None:
        return _duplicate(descriptor, target)
    # Without O_NONBLOCK, opening a FIFO would wait for a reader.
    flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NOCTTY | os.O_NONBLOCK
    descriptor = guarded_open(target, flags, 0o600)
    os.set_blocking(descriptor, True)
    return descriptor


def _duplicate(descriptor: int, target: str) -> int:
    try:
        access = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE
    except OSError:
        access = os.O_RDONLY
    if access == os.O_RDONLY:
        raise OSError(errno.EBADF, "Not open for writing", target)
    return os.dup(descriptor)


def printable(text: str) -> str:
    r"""Escape what could forge a line or drive a terminal, as `\n`, `\x1b` or `\udc80`."""
    if text.isprintable():
        return text
    return _UNSAFE.sub(lambda unsafe: unsafe[0].encode("unicode_escape").decode(), text)
