"""Telling a slow call on the main thread from a fast one that is waiting for a CPU."""

import threading
import time
from pathlib import Path

_COMPUTING = 0.0005  # CPU seconds, beyond any fast call
_SURELY_SLOW = 0.05


class Lookout:
    def __init__(self) -> None:
        self.suspect: object = None
        self._clock = time.pthread_getcpuclockid(threading.main_thread().ident or 0)
        self._spent = 0.0

    def confirms(self, call: object, age: float) -> bool:
        """It takes two looks at one call."""
        spent = time.clock_gettime(self._clock)
        if call is not self.suspect:
            self.suspect, self._spent = call, spent
            return False
        return age > _SURELY_SLOW or spent - self._spent > _COMPUTING or not _is_runnable()


def _is_runnable() -> bool:
    try:
        return Path("/proc/self/stat").read_bytes().rpartition(b") ")[2].startswith(b"R")
    except OSError:
        return False
