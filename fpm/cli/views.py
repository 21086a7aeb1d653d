"""Pools, workers and stacks as lines of styled text, laid out for 80 columns.

The columns are padded by hand because rich's Table is slow for hundreds of rows. Nothing is
parsed as markup, and whatever the master relays goes through `printable`.
"""

import re
from collections.abc import Sequence
from itertools import dropwhile, pairwise

from rich.text import Text

from fpm.cli.readings import Period, Reading, cpu_share
from fpm.ipc.snapshot import (
    BUCKET_BOUNDS,
    Histogram,
    PoolSnapshot,
    RequestSnapshot,
    WorkerSnapshot,
    WorkerStacks,
)
from fpm.report.runtime import PERCENTILES, activity, count_activities
from fpm.system.logfiles import printable

HISTORY = 28  # bars in a sparkline
RECENT = 10  # intervals behind the rate and percentiles

_MIN_ROWS = 3
_OWN_FRAME = re.compile(r"/fpm/(worker|gateway)/\w+\.py:\d+$|<frozen runpy>")
_BARS = "▁▂▃▄▅▆▇█"
_STYLES = {
    "starting": "cyan",
    "busy": "yellow",
    "draining": "magenta",
    "serving": "green",
    "reloading": "cyan",
    "failing": "red",
    "stopping": "magenta",
}


def screen_lines(pools: Sequence[Sequence[Reading]], height: int) -> list[Text]:
    """Each pool's history, within `height` lines. Rows that one pool leaves go to the others."""
    summaries = [_summary(history) for history in pools]
    counts = [len(history[-1].pool.workers) for history in pools]
    room = height + 1 - sum(map(len, summaries)) - len(pools) - sum(map(bool, counts))
    rows = max([*counts, _MIN_ROWS])
    while rows > _MIN_ROWS and sum(min(count, rows) for count in counts) > room:
        rows -= 1
    lines: list[Text] = []
    for summary, history in zip(summaries, pools, strict=True):
        lines += [*summary, *_table(history, rows), Text()]
    if len(lines) - 1 <= height:
        return lines[:-1]
    return [*lines[: height - 1], Text("the rest does not fit; fpm status lists all", "dim")]


def pool_lines(history: Sequence[Reading], max_rows: int | None = None) -> list[Text]:
    return _summary(history) + _table(history, max_rows)


def _summary(history: Sequence[Reading]) -> list[Text]:
    """With one reading the figures cover the pool's whole life, and with more they are recent."""
    now = history[-1]
    lines = [_title(now), _worker_counts(now.pool), _restarts(now.pool), *_traffic(history)]
    return [*lines, _trends(history)] if len(history) > 1 else lines


def _table(history: Sequence[Reading], max_rows: int | None) -> list[Text]:
    workers = history[-1].pool.workers
    heading = "SLOT     PID GEN STATE    SERVED   MEM    CPU    AGE REQUEST"
    lines = [Text(heading, "bold")] if workers else []
    if max_rows is None or len(workers) <= max_rows:
        return lines + [_row(worker, history) for worker in workers]
    shown = {worker.pid for worker in sorted(workers, key=_dullness)[: max_rows - 1]}
    lines += [_row(worker, history) for worker in workers if worker.pid in shown]
    return [*lines, Text(f"and {len(workers) - len(shown)} more; fpm status lists all", "dim")]


def stack_lines(worker: WorkerStacks) -> list[Text]:
    lines = [Text(printable(f"pool {worker.pool}, slot {worker.slot}, pid {worker.pid}"), "bold")]
    for stack in worker.stacks:
        line = Text(f"  {printable(stack.name)}")
        if stack.request:
            line.append(f": {_request(stack.request)}", "yellow")
            line.append(f" for {duration(stack.request.seconds)}")
        lines += [line, *(Text(f"    {printable(frame)}") for frame in _of_app(stack.frames))]
    return lines


def _of_app(frames: list[str]) -> list[str]:
    """Without fpm's outer frames, unless they are all that there is."""
    return [*dropwhile(_OWN_FRAME.search, reversed(frames))][::-1] or frames


def duration(seconds: float) -> str:
    for limit, unit, name in ((0.9995, 0.001, "ms"), (120, 1, "s"), (7200, 60, "m")):
        if seconds < limit:
            return _scaled(seconds / unit, name)
    return _scaled(seconds / 3600, "h") if seconds < 172800 else _scaled(seconds / 86400, "d")


def _scaled(value: float, unit: str) -> str:
    return f"{value:.1f}{unit}" if value < 9.95 else f"{value:.0f}{unit}"


def _count(value: float) -> str:
    for limit, unit, name in ((1e5, 1, ""), (1e7, 1e3, "k"), (1e10, 1e6, "M")):
        if value < limit:
            return f"{value / unit:.0f}{name}"
    return f"{value / 1e9:.0f}G"


def _size(size: int | None) -> str:
    if size is None:
        return "-"
    return _scaled(size / 2**20, "M") if size < 2**30 else _scaled(size / 2**30, "G")


def _request(request: RequestSnapshot) -> str:
    return printable(f"{request.method} {request.uri}")


def _labelled(label: str, *parts: str | tuple[str, str]) -> Text:
    return Text.assemble((f"{label:<9}", "dim"), *parts)


def _trouble(count: int, name: str) -> tuple[str, str]:
    return f"{_count(count)} {name}", "red" if count else ""


def _title(now: Reading) -> Text:
    pool = now.pool
    facts = [f"gen {pool.generation}", f"up {duration(now.uptime)}", pool.interface, pool.app]
    return Text.assemble(
        (printable(pool.name), "bold"),
        "  ",
        (pool.state, _STYLES[pool.state]),
        "  ",
        printable("  ".join(filter(None, [*facts, *pool.listen]))),
    )


def _worker_counts(pool: PoolSnapshot) -> Text:
    counts = ", ".join(f"{n} {name}" for name, n in count_activities(pool).items() if n) or "none"
    limit = f"{printable(pool.process_manager)}, max {pool.max_children}"
    return _labelled("workers", f"{counts} ({limit})")


def _restarts(pool: PoolSnapshot) -> Text:
    recycled = f"{_count(sum(pool.recycles.values()))} recycled, "
    return _labelled("restarts", recycled, _trouble(pool.crashes_total, "crashed"))


def _traffic(history: Sequence[Reading]) -> list[Text]:
    now, pool = history[-1], history[-1].pool
    if len(history) > 1:
        period = Period.between(history[-RECENT - 1 :][0], now)
        span = f"in the last {duration(period.seconds)}"
    else:
        period, span = Period.since_start(now), "since start"
    return [
        _labelled(
            "requests",
            f"{_scaled(period.rate, '/s')} {span}; {_count(pool.requests_total)} in all, ",
            _trouble(pool.responses.get("5xx", 0), "5xx"),
            ", ",
            _trouble(pool.request_timeouts_total, "timed out"),
        ),
        _labelled(
            "latency",
            f"{_percentiles(period.latency):<33}",
            ("wait  ", "dim"),
            _percentiles(period.queue_wait),
        ),
        _labelled(
            "queue",
            _trouble(pool.queue_depth, "waiting"),
            f" (peak {pool.queue_depth_peak}); {_count(pool.queue_waits_total)} waited, ",
            _trouble(pool.queue_rejected_total, "rejected"),
            ", ",
            _trouble(pool.queue_timeouts_total, "timed out"),
        ),
    ]


def _percentiles(histogram: Histogram) -> str:
    cells = []
    for rank in PERCENTILES:
        seconds = histogram.quantile(rank / 100)
        if seconds is None:
            return "-"
        beyond = ">" if seconds >= BUCKET_BOUNDS[-1] else ""
        cells.append(f"p{rank} {beyond}{duration(seconds)}")
    return "  ".join(cells)


def _trends(history: Sequence[Reading]) -> Text:
    rates = [Period.between(*pair).rate for pair in pairwise(history)]
    depths = [reading.pool.queue_depth for reading in history[1:]]
    rate, queue = (_sparkline(rates), "green"), (_sparkline(depths), "red")
    return _labelled("history", "rate ", rate, "  queue ", queue)


def _sparkline(values: Sequence[float]) -> str:
    peak = max(values) or 1
    bars = (_BARS[round(max(value, 0) / peak * (len(_BARS) - 1))] for value in values)
    return "".join(bars).rjust(HISTORY)


def _dullness(worker: WorkerSnapshot) -> tuple[bool, float]:
    """On a short screen, keep the workers that are being replaced and the oldest requests."""
    return activity(worker) in ("idle", "busy"), -worker.request.seconds if worker.request else 1


def _row(worker: WorkerSnapshot, history: Sequence[Reading]) -> Text:
    state, request = activity(worker), worker.request
    memory = _size(history[-1].usage[worker.pid].memory_bytes)
    row = Text(f"{worker.slot:>4} {worker.pid:>7} {worker.generation:>3} ")
    row.append(f"{state:<8}", _STYLES.get(state))
    row.append(f" {_count(worker.served_requests):>6} {memory:>5} {_cpu(worker.pid, history):>6}")
    if request:
        others = f"(+{worker.inflight_requests - 1}) " if worker.inflight_requests > 1 else ""
        row.append(f" {duration(request.seconds):>6} {others}{_request(request)}")
    return row


def _cpu(pid: int, history: Sequence[Reading]) -> str:
    if len(history) > 1:
        share = cpu_share(history[-2], history[-1], pid)
        return "-" if share is None else f"{share:.0%}"
    seconds = history[-1].usage[pid].cpu_seconds
    if seconds is None:
        return "-"
    return f"{seconds:.2f}s" if seconds < 9.95 else duration(seconds)  # the kernel counts by 10 ms
