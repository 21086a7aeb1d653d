"""Figures derived from a snapshot, and the admin API's documents for pools and workers."""

from typing import Any

import msgspec

from fpm.ipc.snapshot import BUCKET_BOUNDS, Histogram, PoolSnapshot, WorkerSnapshot

ACTIVITIES = ("starting", "idle", "busy", "draining")
PERCENTILES = (50, 95, 99)


class Usage(msgspec.Struct):
    """What a worker costs. None where it could not be read."""

    memory_bytes: int | None  # resident, so pages that workers share count in each
    cpu_seconds: float | None


def activity(worker: WorkerSnapshot) -> str:
    """One of ACTIVITIES, so that counts by activity add up to the number of workers."""
    return "draining" if worker.draining else worker.state


def count_activities(pool: PoolSnapshot) -> dict[str, int]:
    counts = dict.fromkeys(ACTIVITIES, 0)
    for worker in pool.workers:
        counts[activity(worker)] += 1
    return counts


def utilisation(pool: PoolSnapshot) -> float:
    """The share in use of what the pool can run at its largest, from 0 to 1."""
    busy = [worker for worker in pool.workers if activity(worker) == "busy"]
    if pool.concurrency:
        in_use = sum(worker.inflight_requests for worker in busy) / pool.concurrency
    else:
        in_use = len(busy)
    return min(in_use / max(pool.max_children, 1), 1.0)


def describe_pool(pool: PoolSnapshot, now: float) -> dict[str, Any]:
    facts = msgspec.structs.asdict(pool)
    del facts["workers"]
    return {
        **facts,
        **count_activities(pool),
        "uptime_seconds": max(now - pool.started_at, 0.0),
        "utilisation": utilisation(pool),
        "requests_total": pool.requests_total,
        "recycles_total": sum(pool.recycles.values()),
        **_percentiles("latency", pool.latency),
        **_percentiles("queue_wait", pool.queue_wait),
        "bucket_bounds": BUCKET_BOUNDS,
    }


def describe_workers(pool: PoolSnapshot, usage: dict[int, Usage]) -> list[dict[str, Any]]:
    return [
        {
            "pool": pool.name,
            **msgspec.structs.asdict(worker),
            **msgspec.structs.asdict(usage[worker.pid]),
            "request": worker.request if worker.state == "busy" else None,
        }
        for worker in sorted(pool.workers, key=lambda worker: (worker.slot, worker.started_at))
    ]


def _percentiles(name: str, histogram: Histogram) -> dict[str, float | None]:
    return {f"{name}_p{rank}": histogram.quantile(rank / 100) for rank in PERCENTILES}
