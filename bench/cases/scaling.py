"""Pools that size themselves, and the advice of `fpm size`."""

import itertools
import re
import time
from collections import defaultdict
from dataclasses import replace

from bench import numbered, traffic, wrk
from bench.case import LOST, Case, Figures, Rounds, Target, afresh, faultless, limit
from bench.processes import SERVER_CORE, BenchError, pinned, wait_until
from bench.servers import APP, FPM, Setup
from bench.site import Site, serve
from bench.traffic import percentile, steady

ALL_STARTED = "all started after ms"
EMPTY_AGAIN = "no workers again after s"
RECOVERED = "wait under target after s"
WORKERS = "workers at the end"
OF_BEST = "of the best rate %"
MAX_CHILDREN = 64
TARGET_WAIT = 0.05


def managed(pm: str, **directives: object) -> Setup:
    settings = {f"pm.{key}": value for key, value in directives.items()}
    return Setup(
        app="work",
        workers=None,
        directives={"pm": pm, "pm.max_children": MAX_CHILDREN, **settings},
    )


def burst_from_nothing(site: Site, _: float) -> Figures:
    def wait_for_no_workers() -> None:
        wait_until(lambda: not site.pool()["workers"], "the pool to empty")

    wait_for_no_workers()
    burst = [(0.0, numbered.post(number, wait=1)) for number in range(16)]
    sent = time.monotonic()
    replies = traffic.send(site.port, burst, connections=None)
    answered = time.monotonic()
    wait_for_no_workers()
    return {
        ALL_STARTED: (max(entry.began for entry in site.ledger()) - sent) * 1e3,
        EMPTY_AGAIN: time.monotonic() - answered,
        LOST: numbered.lost(replies),
    }


def tenfold_step(site: Site, _: float) -> Figures:
    service, step, window = 0.1, 3.0, 0.1

    def request(_: int) -> bytes:
        return numbered.job(service, kept=False)

    timetable = itertools.chain(steady(30, step, request), steady(300, 7, request, start=step))
    replies = traffic.send(site.port, timetable, connections=None, patience=10)
    waits: dict[float, dict[float, float]] = defaultdict(dict)  # by window, then by time sent
    for reply in replies:
        if (sent := reply.sent - step) >= 0:
            waits[sent // window][sent] = reply.latency - service
    missed = [each for each in waits.values() if percentile(each.values(), 95) > TARGET_WAIT]
    late = [sent for each in missed for sent, wait in each.items() if wait > TARGET_WAIT]
    return {
        RECOVERED: max(late, default=0),
        "longest wait ms": max(max(each.values()) for each in waits.values()) * 1e3,
        WORKERS: len(site.pool()["workers"]),
        LOST: numbered.lost(replies),
    }


def cpu_bound(site: Site, seconds: float) -> Figures:
    wrk.run(site, wrk.Load(connections=128, query="cpu=0.005"), seconds)
    return {WORKERS: len(site.pool()["workers"])}


def size_sweep(name: str, about: str, query: str, counts: tuple[int, ...]) -> Case:
    def rate(setup: Setup, seconds: float) -> float:
        with serve(setup) as site:
            site.settle()
            load = wrk.Load(connections=2 * max(counts), query=query, kept=False)
            tally = wrk.run(site, load, seconds)
        if tally.errors:
            raise BenchError(f"{tally.errors} errors with {setup.workers} workers")
        return tally.requests / tally.seconds

    def advice(setup: Setup) -> int:
        with serve(setup) as site:
            output = site.run(pinned([*FPM, "size", APP, "--url", f"/?{query}"], SERVER_CORE))
        if not (found := re.search(r"^pm\.max_children\s*=\s*(\d+)", output, re.MULTILINE)):
            raise BenchError(f"no pm.max_children in: {output}")
        return int(found[1])

    def trial(setup: Setup, seconds: float) -> Rounds:
        while True:
            advised = advice(setup)
            rates = {
                count: rate(replace(setup, workers=count), seconds)
                for count in sorted({advised, *counts})
            }
            yield {
                "advised workers": advised,
                OF_BEST: rates[advised] / max(rates.values()) * 100,
                **{f"requests/s with {count}": value for count, value in rates.items()},
            }

    setups = {"fpm": Setup(app="work")}
    return Case(name, about, setups, trial, [limit(OF_BEST, "≥", 90)], seconds=1.5)


ADAPTIVE = managed("adaptive")
DEBIAN_DYNAMIC = managed("dynamic", start_servers=2, min_spare_servers=1, max_spare_servers=3)
ONDEMAND = managed("ondemand", process_idle_timeout="1s")

CASES = [
    Case(
        "ondemand",
        "16 simultaneous 1 s requests reach a pool with no workers, a 1 s import and a 1 s idle "
        "timeout.",
        {"fpm": replace(ONDEMAND, prelude="import time; time.sleep(1)")},
        afresh(burst_from_nothing),
        [limit(ALL_STARTED, "≤", 200), faultless("fpm")],
    ),
    Case(
        "adaptive-step",
        "100 ms requests step from 30 to 300 a second, for 7 s. The wait is the p95 of each "
        "100 ms, and its target 50 ms. `dynamic` has Debian's spare-server settings.",
        {"fpm": ADAPTIVE, "fpm-dynamic": DEBIAN_DYNAMIC},
        afresh(tenfold_step),
        [
            limit(RECOVERED, "≤", 5),
            Target(
                "seconds sooner than dynamic",
                lambda rows: rows["fpm-dynamic"][RECOVERED] - rows["fpm"][RECOVERED],
                ">",
                0,
            ),
            faultless("fpm", "fpm-dynamic"),
        ],
        rounds=11,
    ),
    Case(
        "adaptive-cpu-bound",
        f"128 clients of a CPU-bound app, on one core, with up to {MAX_CHILDREN} workers allowed.",
        {"fpm": ADAPTIVE},
        afresh(cpu_bound),
        [limit(WORKERS, "<", MAX_CHILDREN)],
        seconds=8,
    ),
    size_sweep(
        "size-cpu-bound",
        "The count that `fpm size` advises, in a sweep: 5 ms of CPU a request.",
        "cpu=0.005",
        (1, 2, 4, 8),
    ),
    size_sweep(
        "size-io-bound",
        "The count that `fpm size` advises, in a sweep: 2 ms of CPU and 18 ms of waiting.",
        "cpu=0.002&wait=0.018",
        (2, 4, 8, 16, 32),
    ),
]
