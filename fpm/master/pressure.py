"""Taking the readings that an adaptive pool is judged by."""

from __future__ import annotations

from copy import deepcopy
from math import inf
from time import thread_time
from typing import TYPE_CHECKING

from fpm.policy.scaling import Pressure
from fpm.system import resources, usage
from fpm.system.cpu_clock import precise_cpu_seconds

if TYPE_CHECKING:
    from fpm.master.pool import Pool
    from fpm.master.worker_process import WorkerProcess

_CPU_BUDGET = 0.05  # of a core. A reading costs more in a larger pool, so that gets fewer.
_MACHINE_INTERVAL = 1.0
_MACHINE_INTERVAL_WITH_QUEUE = 0.1
_WORKER_MEMORY_INTERVAL = 5.0


class PressureGauge:
    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._latest: Pressure | None = None
        self._stale_at = self._machine_at = self._worker_memory_at = -inf
        self._cpus = self._available_memory = self._worker_memory = 0
        self._clocks: dict[int, float] = {}  # by pid
        self._workers_cpu_seconds = 0.0

    def read(self, now: float, serving: list[WorkerProcess]) -> Pressure:
        """The very same object as last time, while a new reading is not due."""
        if self._latest is not None and now < self._stale_at:
            return self._latest
        self._read_room(now, serving)
        pool, began = self._pool, thread_time()
        self._latest = Pressure(
            queue_wait=deepcopy(pool.ledger.queue_wait),
            latency=pool.tally().latency,
            refused=pool.ledger.rejected + pool.ledger.queue_timeouts,
            cpu_seconds=resources.cpu_seconds_used(),
            oldest_wait=pool.queue.oldest_wait(now),
            cpus=self._cpus,
            available_memory=self._available_memory,
            worker_memory=self._worker_memory,
            workers_cpu_seconds=self._read_clocks(serving),
        )
        self._stale_at = now + (thread_time() - began) / _CPU_BUDGET
        return self._latest

    def _read_room(self, now: float, serving: list[WorkerProcess]) -> None:
        interval = _MACHINE_INTERVAL_WITH_QUEUE if self._pool.queue.depth else _MACHINE_INTERVAL
        if now - self._machine_at > interval:
            self._machine_at = now
            self._cpus, self._available_memory = resources.cpu_count(), resources.available_memory()
        if serving and now - self._worker_memory_at > _WORKER_MEMORY_INTERVAL:
            self._worker_memory_at = now
            self._worker_memory = usage.private_memory(serving[0].pid) or 0

    def _read_clocks(self, serving: list[WorkerProcess]) -> float:
        """A worker counts from when it is first seen ready, which leaves out its start."""
        earlier, self._clocks = self._clocks, {}
        for worker in serving:
            if (seconds := precise_cpu_seconds(worker.pid)) is not None:
                self._clocks[worker.pid] = seconds
                self._workers_cpu_seconds += max(seconds - earlier.get(worker.pid, seconds), 0)
        return self._workers_cpu_seconds
