"""Slow requests, too many requests, and what the queue costs when it is not needed."""

import time
from dataclasses import replace

from bench import numbered, saturation, traffic
from bench.case import LOST, P99, Case, Figures, afresh, beside, faultless, limit
from bench.processes import family_wakeups
from bench.servers import Setup
from bench.site import Site
from bench.traffic import percentile, steady
from bench.wrk import Load

IN_TIME = "capacity answered in time %"
REFUSED = "503 or 504"
UNANSWERED = "no clean answer"
WAKEUPS = "wake-ups/s"
WORKERS = 4
POOL = Setup(app="work", workers=WORKERS)


def fast_beside_slow(site: Site, seconds: float) -> Figures:
    def is_slow(number: int) -> bool:
        return number % 100 == 0

    site.settle()
    timetable = steady(1000, seconds, lambda n: numbered.job(wait=0.2 if is_slow(n) else 0))
    replies = traffic.send(site.port, timetable, connections=16)
    fast = [reply.latency * 1e3 for reply in replies if not is_slow(reply.number)]
    return {"p50 ms": percentile(fast, 50), P99: percentile(fast, 99), LOST: numbered.lost(replies)}


def overload(factor: int) -> Case:
    service, warm, end = 0.02, 2.0, 4.5
    capacity = WORKERS / service

    def measure(site: Site, _: float) -> Figures:
        site.settle()
        timetable = steady(capacity * factor, end, lambda _: numbered.job(service, kept=False))
        replies = traffic.send(site.port, timetable, connections=None, patience=1)
        # Any server answers in time until its backlog has built up, so that part is left out.
        in_time = sum(r.status == 200 and warm <= r.sent + r.latency < end for r in replies)
        refused = sum(reply.status in (503, 504) for reply in replies)
        return {
            IN_TIME: in_time / (capacity * (end - warm)) * 100,
            REFUSED: refused,
            UNANSWERED: numbered.lost(replies) - refused,
        }

    # granian's nearest equivalent of a queue with a deadline.
    backpressure = ("--backpressure", "4", "--backpressure-timeout", "500")
    return Case(
        f"overload-{factor}x",
        f"4 workers and 20 ms requests at {factor} times their capacity. Requests may queue for "
        "500 ms where the server has such a setting, and clients give up after 1 s.",
        beside(replace(POOL, directives={"queue.timeout": "500ms"}), "gunicorn", "uwsgi")
        | {"granian": replace(POOL, server="granian", flags=backpressure)},
        afresh(measure),
        [limit(IN_TIME, "≥", 90), limit(UNANSWERED, "≤", 0)],
    )


def queue_cost(connections: int, kept: bool) -> Case:
    reuse = "kept" if kept else "new"
    return Case(
        f"queue-cost-{connections}-{reuse}",
        f"A bare app, 4 workers, {connections} clients on {reuse} connections. The queue runs in "
        "the master and cannot be turned off, so the master's share of CPU stands for its cost.",
        {"fpm": Setup(workers=WORKERS)},
        saturation.requests(Load(connections=connections, kept=kept)),
        [limit(saturation.MASTER, "≤", 5), faultless("fpm")],
        rounds=3,
        seconds=0.6,
    )


def idle_wakeups(site: Site, seconds: float) -> Figures:
    traffic.send(site.port, steady(500, 0.2, lambda _: numbered.job()))
    time.sleep(1.5)
    before = family_wakeups(site.process)
    time.sleep(seconds)
    return {WAKEUPS: (family_wakeups(site.process) - before) / seconds}


CASES = [
    Case(
        "fairness",
        "The fast requests' latency when 1 in 100 takes 200 ms: 4 workers, 16 kept connections, "
        "1,000 requests a second. Each worker runs one request at a time, except in the last row.",
        beside(POOL, "gunicorn-gthread", "granian")
        | {"granian-8-threads": replace(POOL, server="granian", threads=8)},
        afresh(fast_beside_slow),
        [limit(P99, "<", 10), faultless("fpm")],
        seconds=3,
    ),
    overload(2),
    overload(5),
    *(queue_cost(connections, kept) for connections in (32, 64) for kept in (True, False)),
    Case(
        "idle-wakeups",
        "How often any thread of an idle pool of 4 workers wakes, by its context switches.",
        {"fpm": POOL, "fpm-asgi": replace(POOL, interface="asgi")},
        afresh(idle_wakeups),
        [limit(WAKEUPS, "≤", 2), limit(WAKEUPS, "≤", 2, "fpm-asgi")],
        seconds=3,
    ),
]
