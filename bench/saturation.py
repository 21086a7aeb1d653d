"""Trials that keep a server busy and divide its CPU time by the work done."""

import asyncio
import sys
import time
from collections.abc import Callable

from websockets.asyncio.client import connect

from bench import browser, wrk
from bench.case import CPU, ERRORS, P99, RATE, Figures, Rounds, Trial
from bench.processes import own_cpu
from bench.servers import MARKS, Setup
from bench.site import Site, serve
from bench.traffic import percentile

BUSY = "core busy %"
MASTER = "master's share %"
WARM_UP = 0.2


def cost(site: Site, load: Callable[[], wrk.Tally]) -> Figures:
    before, master_before = site.cpu(), own_cpu(site.process)
    tally = load()
    spent = site.cpu() - before
    figures = {
        CPU: spent / tally.requests * 1e6,
        RATE: tally.requests / tally.seconds,
        P99: tally.p99 * 1e3,
        BUSY: spent / tally.seconds * 100,
        ERRORS: tally.errors,
    }
    if site.setup.server == "fpm":
        figures[MASTER] = (own_cpu(site.process) - master_before) / spent * 100
        if tally.errors:
            print(site.recent_logs(), file=sys.stderr)
    return figures


def prepare(site: Site, load: wrk.Load) -> None:
    """Checks the server's answer and warms it up."""
    setup = site.setup
    wrk.verify(site, load, b"%d" % load.body if setup.app == "upload" else b"x" * setup.size)
    if setup.workers != 1:
        site.settle()
    wrk.run(site, load, WARM_UP)


def one_round(site: Site, load: wrk.Load, seconds: float) -> Figures:
    return cost(site, lambda: wrk.run(site, load, seconds))


def requests(load: wrk.Load) -> Trial:
    def trial(setup: Setup, seconds: float) -> Rounds:
        with serve(setup) as site:
            prepare(site, load)
            while True:
                figures = one_round(site, load, seconds)
                if setup.server in MARKS:
                    site.process.suspend()  # fastpysgi spins while idle, on the others' core
                try:
                    yield figures
                finally:
                    site.process.resume()

    return trial


async def echo(port: int, seconds: float, connections: int = 32) -> wrk.Tally:
    latencies: list[float] = []
    start = time.monotonic()

    async def converse() -> int:
        wrong = 0
        url = f"ws://127.0.0.1:{port}{browser.some_path()}"
        async with connect(url, compression=None, proxy=None, close_timeout=1) as socket:
            while (sent := time.monotonic()) < start + seconds:
                message = f"{sent:<100}"
                await socket.send(message)
                wrong += await socket.recv() != message
                latencies.append(time.monotonic() - sent)
        return wrong

    async with asyncio.timeout(seconds + 30):
        errors = sum(await asyncio.gather(*(converse() for _ in range(connections))))
    return wrk.Tally(len(latencies), seconds, percentile(latencies, 99), errors)


def messages(setup: Setup, seconds: float) -> Rounds:
    with serve(setup) as site:
        asyncio.run(echo(site.port, WARM_UP))
        while True:
            yield cost(site, lambda: asyncio.run(echo(site.port, seconds)))
