"""What the scaling policies are told about a pool, and what each of them answers."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from math import ceil

from fpm.ipc.snapshot import Histogram


@dataclass(frozen=True, slots=True)
class Pressure:
    """Counters since the pool began, then gauges. The policy keeps these: never mutate one."""

    queue_wait: Histogram
    latency: Histogram  # time in a worker, without the queue wait
    refused: int  # rejections and queue timeouts
    cpu_seconds: float  # used by the whole machine or cgroup
    oldest_wait: float
    cpus: float
    available_memory: int
    worker_memory: int  # 0 while unknown
    workers_cpu_seconds: float = 0.0  # a counter: used by this pool's workers once ready


@dataclass(frozen=True, slots=True)
class Demand:
    """A pool now. Draining workers and their requests count in `draining` alone."""

    size: int  # slots, those whose worker is still starting included
    starting: int
    idle: Mapping[int, float]  # slot -> since when its worker has had no request
    draining: int
    waiting: int
    concurrency: int  # requests that one worker runs at once; 0 for no limit
    inflight: int
    floor: int  # the operator's minimum; for a static pool, its exact size
    ceiling: int  # beats the floor
    pressure: Pressure | None = None  # for adaptive pools
    slots: Collection[int] = ()  # every slot, so that a pool with no idle worker can shrink
    unserved: Collection[int] = ()  # those of them that have no ready worker

    @property
    def occupied(self) -> int:
        """How many workers the running and waiting requests would fill."""
        if self.concurrency:
            return ceil((self.inflight + self.waiting) / self.concurrency)
        return max(self.size - self.starting - len(self.idle), min(self.waiting, 1))


@dataclass(frozen=True, slots=True)
class Wish:
    """The size that a process manager wants, before the floor and the ceiling apply."""

    size: int
    reason: str = ""
    recheck_at: float | None = None
