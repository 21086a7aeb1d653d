"""Memory, and the cost of things that should be close to free."""

import http.client
import statistics
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace

from bench import saturation, traffic, wrk
from bench.apps.bare import BLOCK, pieces
from bench.case import (
    CPU,
    LOST,
    RATE,
    Case,
    Figures,
    Rounds,
    Rows,
    Target,
    afresh,
    beside,
    faultless,
    limit,
    preloaded_gunicorn,
    quotient,
)
from bench.numbered import lost
from bench.processes import BenchError, family_pss, own_cpu, wait_until, watch_peak_memory
from bench.servers import Interface, Setup
from bench.site import Site, free_port, serve

PSS = "PSS MiB"
ADDED = "most added to a process MiB"
UP, DOWN = "upload time, 1 GB ÷ 100 MB", "download time, 1 GB ÷ 100 MB"
MASTER_CPU = "master's CPU % of a core"
STATUS_TIME = "fpm status ms"
DROP = "drop %"
LOGIN = "/admin/login/"


def pool_memory(site: Site, _: float) -> Figures:
    site.settle()
    # The same number of requests for each server, and so many at once that every worker has some.
    load = wrk.Load(path=LOGIN, kept=False)
    replies = traffic.send(site.port, [(0.0, load.request()) for _ in range(800)], patience=60)
    return {PSS: family_pss(site.process), LOST: lost(replies)}


def upload(connection: http.client.HTTPConnection, size: int) -> int:
    connection.request("POST", "/", pieces(size, BLOCK), {"Content-Length": str(size)})
    return int(connection.getresponse().read())


def download(connection: http.client.HTTPConnection, size: int) -> int:
    connection.request("GET", f"/?{size}")
    response = connection.getresponse()
    return sum(map(len, iter(lambda: response.read(BLOCK), b"")))


def gigabyte_each_way(site: Site, _: float) -> Figures:
    def timed(move: Callable[[http.client.HTTPConnection, int], int], size: int) -> float:
        start = time.monotonic()
        with closing(site.connect()) as connection:
            if (moved := move(connection, size)) != size:
                raise BenchError(f"{move.__name__}: {moved} of {size} bytes arrived")
        return time.monotonic() - start

    added = watch_peak_memory(site.process)
    figures: Figures = {}
    for column, move in ((UP, upload), (DOWN, download)):
        # The best of three, since a virtual machine's first use of fresh page cache is slow.
        small, large = (min(timed(move, size) for _ in range(3)) for size in (10**8, 10**9))
        figures |= {f"1 GB {move.__name__} s": large, column: large / small}
    return figures | {ADDED: added()}


def large_bodies(interface: Interface) -> Case:
    direct = Setup(app="transfer", interface=interface)
    setups = {
        "fpm": direct,
        "fpm-fastcgi": replace(direct, nginx="fastcgi"),
        "fpm-uwsgi": replace(direct, nginx="uwsgi", kept=False),
    }

    def worst(*columns: str) -> Callable[[Rows], float]:
        return lambda rows: max(rows[row][column] for row in setups for column in columns)

    return Case(
        f"gigabyte-{interface}",
        "100 MB and 1 GB each way, over HTTP and through nginx.",
        setups,
        afresh(gigabyte_each_way),
        [
            Target(ADDED, worst(ADDED), "<", 20),
            Target("time for ten times the size, at worst", worst(UP, DOWN), "≤", 15),
        ],
    )


def is_served(connection: http.client.HTTPConnection) -> bool:
    try:
        connection.request("GET", "/")
        response = connection.getresponse()
        response.read()
    except (OSError, http.client.HTTPException):
        return False
    return response.status == 200


def recycle(site: Site) -> None:
    def pids() -> set[int]:
        return {worker["pid"] for worker in site.pool()["workers"]}

    old = pids()
    site.fpm("recycle")
    wait_until(lambda: not old & pids(), "the old workers to leave")


def among_idle_connections(setup: Setup, seconds: float) -> Rounds:
    load = wrk.Load()
    with serve(setup) as site, ExitStack() as stack:
        idle = [stack.enter_context(closing(site.connect())) for _ in range(setup.idle)]
        for connection in idle:
            connection.connect()
            connection.auto_open = False  # Or it would reconnect, and hide a drop.
            if not is_served(connection):
                raise BenchError("a connection was not served")
        while True:
            saturation.prepare(site, load)
            figures = saturation.one_round(site, load, seconds)
            recycle(site)
            yield figures | {LOST: sum(not is_served(connection) for connection in idle)}


def idle_connections(interface: Interface) -> Case:
    alone = Setup(interface=interface)
    return Case(
        f"idle-connections-{interface}",
        "A bare app with and without 10,000 idle connections. After each round the worker is "
        "recycled, and each idle connection must still be served.",
        {"fpm": alone, "fpm-10000-idle": replace(alone, idle=10_000)},
        among_idle_connections,
        [quotient(CPU, "fpm-10000-idle", "fpm", "≤", 1.1), faultless("fpm", "fpm-10000-idle")],
        rounds=3,
        seconds=1,
    )


def added_by_log(rows: Rows) -> float:
    def added(server: str) -> float:
        return rows[f"{server}-logging"][CPU] - rows[server][CPU]

    return added("fpm") / added("gunicorn")


def idle_master(site: Site, seconds: float) -> Figures:
    site.settle()
    before = own_cpu(site.process)
    time.sleep(seconds)
    return {MASTER_CPU: (own_cpu(site.process) - before) / seconds * 100}


@contextmanager
def scraping(port: int) -> Iterator[None]:
    done = threading.Event()

    def scrape_each_second() -> None:
        pause = 0.5
        while not done.wait(pause):
            pause = 1
            with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=5)) as connection:
                connection.request("GET", "/metrics")
                if b"# TYPE" not in connection.getresponse().read():
                    raise BenchError("/metrics gave no metrics")

    with ThreadPoolExecutor(1) as thread:
        scraper = thread.submit(scrape_each_second)
        try:
            yield
        finally:
            done.set()
        scraper.result()


def with_and_without_scraping(setup: Setup, seconds: float) -> Rounds:
    """One server does both, since two may differ by more than the effect."""
    port, load = free_port(), wrk.Load()
    with serve(replace(setup, directives={"admin.listen": f"127.0.0.1:{port}"})) as site:
        saturation.prepare(site, load)
        while True:
            alone = saturation.one_round(site, load, seconds)[RATE]
            with scraping(port):
                scraped = saturation.one_round(site, load, seconds)[RATE]
            yield {RATE: alone, f"{RATE}, scraped": scraped, DROP: (1 - scraped / alone) * 100}


def status_time(site: Site, _: float) -> Figures:
    wait_until(lambda: site.pool()["idle"] == site.setup.workers, "every worker", 60)

    def timed() -> float:
        start = time.monotonic()
        site.fpm("status")
        return time.monotonic() - start

    return {STATUS_TIME: statistics.median(timed() for _ in range(5)) * 1e3}


DJANGO = Setup(app="stock-django", workers=8, directives={"warmup[]": f"http://localhost{LOGIN}"})
LOGGING = beside(Setup(access_log=True), "gunicorn")

CASES = [
    Case(
        "memory",
        "Every process of a pool of 8 stock Django workers, after load on the admin's login "
        "page. fpm has that page as its `warmup[]`.",
        beside(DJANGO, "gunicorn", "granian", "uwsgi") | preloaded_gunicorn(DJANGO),
        afresh(pool_memory),
        [
            quotient(PSS, "fpm", "gunicorn", "≤", 0.5),
            quotient(PSS, "fpm", "gunicorn-preload", "<", 1),
            faultless("fpm"),
        ],
    ),
    large_bodies("wsgi"),
    large_bodies("asgi"),
    idle_connections("wsgi"),
    idle_connections("asgi"),
    Case(
        "access-log-cost",
        "A bare WSGI app with and without an access log in the combined format.",
        beside(Setup(), "gunicorn") | {f"{name}-logging": setup for name, setup in LOGGING.items()},
        saturation.requests(wrk.Load()),
        [Target("CPU that the log adds: fpm ÷ gunicorn", added_by_log, "<", 0.5)],
        rounds=3,
        seconds=0.6,
    ),
    Case(
        "idle-pools",
        "Fifty idle pools of one worker each.",
        {"fpm": Setup(pools=50)},
        afresh(idle_master),
        [limit(MASTER_CPU, "<", 1)],
        seconds=3,
    ),
    Case(
        "scrape",
        "A bare WSGI app's throughput with `/metrics` scraped once a second.",
        {"fpm": Setup()},
        with_and_without_scraping,
        [limit(DROP, "<", 2)],
        rounds=7,
        seconds=1,
    ),
    Case(
        "status-time",
        "The whole of the `fpm status` command, for 200 workers.",
        {"fpm": Setup(workers=200)},
        afresh(status_time),
        [limit(STATUS_TIME, "≤", 300)],
    ),
]
