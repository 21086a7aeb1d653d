"""A pool as a command reads it, and what happened between two readings."""

from dataclasses import dataclass
from typing import Any

import msgspec

from fpm.ipc.snapshot import Histogram, PoolSnapshot
from fpm.report.runtime import Usage


@dataclass(frozen=True)
class Reading:
    pool: PoolSnapshot
    usage: dict[int, Usage]
    uptime: float


def parse_readings(status: dict[str, Any]) -> list[Reading]:
    return [
        Reading(
            msgspec.convert(pool, PoolSnapshot),
            {worker["pid"]: msgspec.convert(worker, Usage) for worker in pool["workers"]},
            pool["uptime_seconds"],
        )
        for pool in status["pools"]
    ]


@dataclass(frozen=True)
class Period:
    seconds: float
    requests: int
    latency: Histogram
    queue_wait: Histogram

    @classmethod
    def since_start(cls, now: Reading) -> "Period":
        return cls(now.uptime, now.pool.requests_total, now.pool.latency, now.pool.queue_wait)

    @classmethod
    def between(cls, earlier: Reading, now: Reading) -> "Period":
        return cls(
            now.uptime - earlier.uptime,
            now.pool.requests_total - earlier.pool.requests_total,
            now.pool.latency - earlier.pool.latency,
            now.pool.queue_wait - earlier.pool.queue_wait,
        )

    @property
    def rate(self) -> float:
        return self.requests / self.seconds if self.seconds > 0 else 0.0


def cpu_share(earlier: Reading, now: Reading, pid: int) -> float | None:
    """The share of one core that a worker used, if both readings have it."""
    before = earlier.usage[pid].cpu_seconds if pid in earlier.usage else None
    after = now.usage[pid].cpu_seconds
    if before is None or after is None or now.uptime <= earlier.uptime:
        return None
    return (after - before) / (now.uptime - earlier.uptime)
