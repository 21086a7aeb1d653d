"""Snapshots as Prometheus metrics. No label comes from a request."""

from collections.abc import Callable, Iterator, Mapping
from itertools import accumulate

from prometheus_client import Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from fpm.ipc.snapshot import BUCKET_BOUNDS, STATUS_CLASSES, Histogram, PoolSnapshot
from fpm.report.runtime import Usage, count_activities, utilisation

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_BUCKET_LABELS = (*map(str, BUCKET_BOUNDS), "+Inf")

_Kind = type[CounterMetricFamily] | type[GaugeMetricFamily]


def render_metrics(pools: list[PoolSnapshot], usage: dict[int, Usage]) -> Iterator[bytes]:
    """One metric at a time, so that the caller can do other work in between."""
    for family in _families(pools, usage):
        yield generate_latest(_OneFamily(family))


class _OneFamily(Collector):
    def __init__(self, family: Metric) -> None:
        self._family = family

    def collect(self) -> list[Metric]:
        return [self._family]


def _families(pools: list[PoolSnapshot], usage: dict[int, Usage]) -> Iterator[Metric]:
    def plain(kind: _Kind, name: str, text: str, read: Callable[[PoolSnapshot], float]) -> Metric:
        family = kind(f"fpm_{name}", text, labels=["pool"])
        for pool in pools:
            family.add_metric([pool.name], read(pool))
        return family

    def split(
        kind: _Kind,
        name: str,
        text: str,
        label: str,
        read: Callable[[PoolSnapshot], Mapping[str, float]],
    ) -> Metric:
        family = kind(f"fpm_{name}", text, labels=["pool", label])
        for pool in pools:
            for key, value in read(pool).items():
                family.add_metric([pool.name, key], value)
        return family

    def histogram(name: str, text: str, read: Callable[[PoolSnapshot], Histogram]) -> Metric:
        family = HistogramMetricFamily(f"fpm_{name}", text, labels=["pool"])
        for pool in pools:
            buckets = list(zip(_BUCKET_LABELS, accumulate(read(pool).counts), strict=True))
            family.add_metric([pool.name], buckets, read(pool).seconds)
        return family

    def responses(pool: PoolSnapshot) -> dict[str, int]:
        return dict.fromkeys(STATUS_CLASSES, 0) | pool.responses

    def state(pool: PoolSnapshot) -> dict[str, int]:
        return {pool.state: 1}

    def inflight(pool: PoolSnapshot) -> int:
        return sum(worker.inflight_requests for worker in pool.workers)

    def memory(pool: PoolSnapshot) -> list[int]:
        return [usage[worker.pid].memory_bytes or 0 for worker in pool.workers]

    counter, gauge = CounterMetricFamily, GaugeMetricFamily
    yield split(counter, "requests", "Requests that workers answered.", "status", responses)
    yield histogram("request_duration_seconds", "Time in a worker.", lambda p: p.latency)
    yield plain(gauge, "requests_in_flight", "Requests that are running.", inflight)
    yield plain(counter, "request_timeouts", "Requests cut.", lambda p: p.request_timeouts_total)
    yield plain(counter, "slow_requests", "Slow requests.", lambda p: p.slow_requests_total)

    yield histogram("queue_wait_seconds", "Time in the queue.", lambda p: p.queue_wait)
    yield plain(gauge, "queue_depth", "Requests that wait for a worker.", lambda p: p.queue_depth)
    yield plain(gauge, "queue_capacity", "Requests that may wait.", lambda p: p.queue_capacity)
    yield plain(counter, "queue_waits", "Requests that had to wait.", lambda p: p.queue_waits_total)
    yield plain(counter, "queue_rejected", "Refused with 503.", lambda p: p.queue_rejected_total)
    yield plain(counter, "queue_timeouts", "Refused with 504.", lambda p: p.queue_timeouts_total)

    yield split(gauge, "workers", "Worker processes.", "state", count_activities)
    yield plain(gauge, "max_children", "The pool's largest size.", lambda p: p.max_children)
    yield plain(gauge, "utilisation_ratio", "Share in use of the largest size.", utilisation)
    yield split(counter, "recycles", "Workers replaced in turn.", "reason", lambda p: p.recycles)
    yield plain(counter, "crashes", "Workers that died unasked.", lambda p: p.crashes_total)
    yield plain(
        gauge,
        "resident_memory_bytes",
        "Sum over the workers, with shared pages counted in each.",
        lambda p: sum(memory(p)),
    )
    yield plain(
        gauge,
        "largest_worker_memory_bytes",
        "Resident memory of the largest worker.",
        lambda p: max(memory(p), default=0),
    )

    yield split(gauge, "pool_state", "1 for the pool's present state.", "state", state)
    yield plain(gauge, "generation", "The generation of the code.", lambda p: p.generation)
    yield plain(gauge, "start_time_seconds", "When the pool started.", lambda p: p.started_at)
