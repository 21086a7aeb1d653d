"""A pool's running totals, and the record of its events."""

import time
from collections.abc import Callable
from time import monotonic

from fpm.ipc.scoreboard import Tally
from fpm.ipc.snapshot import Histogram
from fpm.master.logs.error_log import pool_log
from fpm.master.timer import Timer

RECYCLE_REASONS = ("max_requests", "max_memory", "max_lifetime", "reload", "operator", "timeout")

_EPISODE_GAP = 2.0  # with no refusal for this long, an overload is over

# Takes the type, the pool, the slot, the pid and the reason.
EventRecorder = Callable[[str, str | None, int | None, int | None, str], None]


class Ledger:
    def __init__(self, name: str, record: EventRecorder) -> None:
        self.started_at = time.time()
        self.departed = Tally.empty()  # the requests of workers that have gone
        self.queue_wait = Histogram()
        self.recycles = dict.fromkeys(RECYCLE_REASONS, 0)
        self.rejected = self.queue_timeouts = self.depth_peak = 0
        self.crashes = self.request_timeouts = self.slow_requests = 0
        self.busy_peak = self.ceiling_reached = 0
        self._name = name
        self._record = record
        self._log = pool_log(name)
        self._refused_before = 0
        self._last_refusal = 0.0
        self._episode = Timer(self._end_episode)

    def rename(self, name: str) -> None:
        self._name, self._log = name, pool_log(name)

    def event(
        self, type: str, reason: str = "", slot: int | None = None, pid: int | None = None
    ) -> None:
        self._record(type, self._name, slot, pid, reason)

    def note_wait(self, seconds: float) -> None:
        self.queue_wait.observe(seconds if seconds > 0 else 0.0)

    def note_busy(self, workers: int) -> None:
        self.busy_peak = max(self.busy_peak, workers)

    def note_depth(self, depth: int) -> None:
        self.depth_peak = max(self.depth_peak, depth)

    def note_refusal(self, status: int, reason: str) -> None:
        if not self._last_refusal:
            self._refused_before = self.rejected + self.queue_timeouts
            self._log.warning("refusing requests with %d: %s", status, reason)
            self.event("overload", reason)
            self._episode.set(monotonic() + _EPISODE_GAP)
        self._last_refusal = monotonic()
        if status == 504:
            self.queue_timeouts += 1
        else:
            self.rejected += 1

    def _end_episode(self) -> None:
        if monotonic() < self._last_refusal + _EPISODE_GAP:
            self._episode.set(self._last_refusal + _EPISODE_GAP)
            return
        self._last_refusal = 0.0
        summary = f"{self.rejected + self.queue_timeouts - self._refused_before} refused"
        self._log.notice("no longer refusing requests; %s", summary)
        self.event("overload_end", summary)
