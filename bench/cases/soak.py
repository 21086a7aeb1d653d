"""A long run of mixed traffic, while everything that can happen to a pool happens."""

import itertools
import random
import signal
import statistics
import time
from collections.abc import Callable, Iterator

from bench import browser, nginx, numbered, traffic
from bench.case import Case, Figures, afresh, faultless, limit
from bench.processes import MIB
from bench.servers import Setup
from bench.site import SOCKET, Site, free_port, write_app

MEMORY_GROWTH = "master's growth MiB"
DESCRIPTOR_GROWTH = "master's growth in descriptors"
RATE = 200
PAUSE = 3


def mixed(id: str) -> bytes:
    wait, body = random.choices(
        [(0, 0), (0, 100), (0.02, 100), (0.3, 0), (0, 2_000_000)], [60, 30, 9, 0.5, 0.5]
    )[0]
    return browser.request(query=f"id={id}&wait={wait}", body=body)


def soak(site: Site, seconds: float) -> Figures:
    def reload() -> None:
        write_app(site.setup, site.folder)
        site.fpm("reload")

    def broken_reload() -> None:
        site.break_app()
        site.process.send_signal(signal.SIGHUP)

    events: Iterator[Callable[[], object]] = itertools.cycle(
        [
            lambda: site.fpm("scale", "8"),
            lambda: site.fpm("recycle"),
            broken_reload,
            reload,
            lambda: site.fpm("scale", "3"),
        ]
    )
    by_http = traffic.steady(RATE, seconds, lambda n: mixed(f"http-{n}"))
    by_fastcgi = traffic.steady(RATE, seconds, lambda n: mixed(f"fastcgi-{n}"))
    port, end = free_port(), time.monotonic() + seconds
    memory, descriptors = [], []
    with (
        nginx.in_front(site.folder / SOCKET, port, "fastcgi", kept=True),
        traffic.sending(site.port, by_http, patience=30) as http_replies,
        traffic.sending(port, by_fastcgi, patience=30) as fastcgi_replies,
    ):
        while time.monotonic() < end:
            next(events)()
            time.sleep(PAUSE)
            memory.append(site.process.memory_info().rss / MIB)
            descriptors.append(float(site.process.num_fds()))
    replies = http_replies + fastcgi_replies
    return numbered.audit(site, replies) | {
        "requests": len(replies),
        "events": len(memory),
        MEMORY_GROWTH: growth(memory),
        DESCRIPTOR_GROWTH: growth(descriptors),
    }


def growth(samples: list[float]) -> float:
    """From the second quarter of the run to the last. The first is left for warming up."""
    quarter = max(1, len(samples) // 4)
    return statistics.median(samples[-quarter:]) - statistics.median(samples[quarter:][:quarter])


CASES = [
    Case(
        "soak",
        "400 mixed requests a second through nginx, by HTTP and FastCGI, with recycling after 500 "
        "requests and, every few seconds, a reload, a broken reload, a recycle or a resize.",
        {"fpm": Setup(app="work", nginx="http", workers=4, max_requests=500)},
        afresh(soak),
        [faultless("fpm"), limit(MEMORY_GROWTH, "≤", 2), limit(DESCRIPTOR_GROWTH, "≤", 4)],
        seconds=1200,
        only_when_named=True,
    )
]
