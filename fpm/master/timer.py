"""A timer that can be moved, and that costs nothing while it is set to never."""

import asyncio
from collections.abc import Callable
from math import inf


class Timer:
    """Times are on the monotonic clock, which is also the event loop's and the workers'."""

    def __init__(self, callback: Callable[[], object]) -> None:
        self.at = inf
        self._callback = callback
        self._handle: asyncio.TimerHandle | None = None

    def set(self, at: float) -> None:
        if at != self.at:
            if self._handle is not None:
                self._handle.cancel()
            self.at = at
            self._handle = None if at == inf else asyncio.get_running_loop().call_at(at, self._ring)

    def bring_forward(self, at: float) -> None:
        self.set(min(at, self.at))

    def cancel(self) -> None:
        self.set(inf)

    def _ring(self) -> None:
        self.at, self._handle = inf, None
        self._callback()
