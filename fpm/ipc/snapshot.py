"""A pool at one moment, as the master shows it to the status page, the API and the commands."""

from bisect import bisect_left
from typing import Literal

from msgspec import Struct, field

# Upper bounds in seconds. A histogram has one more bucket, for everything longer.
BUCKET_BOUNDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 60.0)
STATUS_CLASSES = ("1xx", "2xx", "3xx", "4xx", "5xx")

PoolState = Literal["starting", "serving", "reloading", "failing", "stopping"]
WorkerState = Literal["starting", "idle", "busy"]


class Histogram(Struct):
    counts: list[int] = field(default_factory=lambda: [0] * (len(BUCKET_BOUNDS) + 1))
    seconds: float = 0.0

    def observe(self, seconds: float) -> None:
        self.counts[bisect_left(BUCKET_BOUNDS, seconds)] += 1
        self.seconds += seconds

    def __add__(self, other: "Histogram") -> "Histogram":
        counts = [a + b for a, b in zip(self.counts, other.counts, strict=True)]
        return Histogram(counts, self.seconds + other.seconds)

    def __sub__(self, earlier: "Histogram") -> "Histogram":
        counts = [a - b for a, b in zip(self.counts, earlier.counts, strict=True)]
        return Histogram(counts, self.seconds - earlier.seconds)

    def quantile(self, share: float) -> float | None:
        """Estimate by interpolating within a bucket, as Prometheus does. None if empty."""
        rank = share * sum(self.counts)
        lower = 0.0
        for count, upper in zip(self.counts, BUCKET_BOUNDS, strict=False):
            if count and rank <= count:
                return lower + (upper - lower) * rank / count
            rank -= count
            lower = upper
        return lower if self.counts[-1] else None


class RequestSnapshot(Struct):
    """The oldest request in flight or, for an idle worker, the last. Its text is untrusted."""

    method: str
    uri: str
    content_length: int
    seconds: float  # its age while it runs, then its duration


class WorkerSnapshot(Struct, kw_only=True):
    slot: int  # a successor shares its slot with the worker that it replaces
    pid: int
    generation: int
    state: WorkerState
    draining: bool
    started_at: float  # Unix time
    served_requests: int
    inflight_requests: int
    connections: int
    restart_count: int
    request: RequestSnapshot | None


class PoolSnapshot(Struct, kw_only=True):
    """Totals include departed workers, so they never fall."""

    name: str
    app: str
    interface: str  # "wsgi" or "asgi"; empty until the app has loaded
    process_manager: str
    listen: list[str]
    state: PoolState
    generation: int
    started_at: float  # Unix time
    max_children: int
    concurrency: int  # requests that one worker runs at once; 0 for no limit
    workers: list[WorkerSnapshot]
    responses: dict[str, int]  # by STATUS_CLASSES
    latency: Histogram
    queue_wait: Histogram
    queue_depth: int
    queue_depth_peak: int
    queue_capacity: int
    queue_waits_total: int
    queue_rejected_total: int
    queue_timeouts_total: int
    recycles: dict[str, int]  # by reason
    crashes_total: int
    request_timeouts_total: int
    slow_requests_total: int
    busy_peak: int
    max_children_reached_total: int

    @property
    def requests_total(self) -> int:
        return sum(self.responses.values())


class Stack(Struct):
    """What one thread or task of a worker is doing. Its text is untrusted."""

    name: str
    request: RequestSnapshot | None
    frames: list[str]  # innermost first, each as "function() path:line"


class WorkerStacks(Struct):
    pool: str
    slot: int
    pid: int
    stacks: list[Stack]
