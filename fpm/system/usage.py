"""What another process uses. Each answer is None if it has gone or may not be read."""

from collections.abc import Callable
from typing import TypeVar

import psutil

_Figure = TypeVar("_Figure")


def _measure(pid: int, read: Callable[[psutil.Process], _Figure]) -> _Figure | None:
    try:
        process = psutil.Process(pid)
        figure = read(process)
        return None if process.status() == psutil.STATUS_ZOMBIE else figure
    except (psutil.Error, OSError):
        return None


def resident_memory(pid: int) -> int | None:
    """Bytes in RAM, shared ones included: a cheap upper bound for the private size."""
    return _measure(pid, lambda process: process.memory_info().rss)


def private_memory(pid: int) -> int | None:
    """Bytes that no other process shares. The kernel walks the page tables to count them."""
    return _measure(pid, lambda process: process.memory_full_info().uss)


def cpu_seconds(pid: int) -> float | None:
    """User and system time, without that of its children."""
    times = _measure(pid, psutil.Process.cpu_times)
    return None if times is None else times.user + times.system
