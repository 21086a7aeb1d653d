"""Calls and constants that Python leaves out, at least where it is built for old systems, as
conda's is.
"""

import ctypes
import fcntl
import os

EPOLLEXCLUSIVE = 1 << 28

_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 1, 2
_F_ADD_SEALS, _F_SEAL_SHRINK, _F_SEAL_GROW = 1033, 2, 4
_SYS_PIDFD_OPEN = 434

_libc = ctypes.CDLL(None, use_errno=True)
_libc.prctl.argtypes = [ctypes.c_int, *[ctypes.c_ulong] * 4]
_libc.syscall.argtypes = [ctypes.c_long] * 3


def _checked(result: int) -> int:
    if result < 0:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
    return result


def prctl(option: int, value: int) -> None:
    _checked(_libc.prctl(option, value, 0, 0, 0))


def memory_file(name: str) -> int:
    return _checked(_libc.memfd_create(name.encode(), _MFD_CLOEXEC | _MFD_ALLOW_SEALING))


def seal_size(memory_file: int) -> None:
    fcntl.fcntl(memory_file, _F_ADD_SEALS, _F_SEAL_SHRINK | _F_SEAL_GROW)


def open_process(pid: int) -> int:
    """A descriptor that becomes readable when the process has exited."""
    return _checked(_libc.syscall(_SYS_PIDFD_OPEN, pid, 0))
