"""`fpm size`: what one worker of an app costs in memory, and a request in CPU."""

import asyncio
import signal
from collections.abc import Sequence
from time import monotonic
from typing import NamedTuple

import h11

from fpm.config.settings import PoolSettings
from fpm.ipc.scoreboard import INFLIGHT, LATENCY_SUM, SERVED
from fpm.master.invocation import Invocation
from fpm.master.pool import Pool
from fpm.master.private_pool import fetch_status, private_pool
from fpm.master.worker_process import WorkerProcess
from fpm.policy.sizing import Measurement
from fpm.system import usage
from fpm.system.cpu_clock import precise_cpu_seconds, run_queue_seconds

REQUEST_TIMEOUT = 60.0

_SECONDS = 1.0  # of requests, unless that is too few or too many rounds
_LEAST_ROUNDS = 3
_MOST_ROUNDS = 200


class MeasuringError(Exception):
    """The text is for the operator."""


class _Clocks(NamedTuple):
    requests: float
    in_requests: float
    on_cpu: float
    in_run_queue: float


async def measure(
    invocation: Invocation, settings: PoolSettings, urls: Sequence[str]
) -> Measurement:
    """Raises MeasuringError, or ConfigError if the private socket cannot be made."""
    task = asyncio.current_task()
    assert task is not None
    for number in (signal.SIGTERM, signal.SIGHUP):
        asyncio.get_running_loop().add_signal_handler(number, task.cancel)
    async with private_pool(invocation, settings) as pool:
        if not pool.serving():
            raise MeasuringError(f"{settings.app} did not start")
        [worker] = pool.serving()
        cpu_share, seconds = await _time_requests(pool, worker, urls) if urls else (None, None)
        template = pool.current.template
        shared = usage.resident_memory(template.pid) if template else None
        private = usage.private_memory(worker.pid)
        if worker.has_ended or shared is None:
            raise MeasuringError("a process of the app ended while it was being measured")
        if private is None:
            # Reading another user's page tables takes a capability that containers often lack.
            private = usage.resident_memory(worker.pid) or 0
        return Measurement(pool.interface, shared, private, cpu_share, seconds)


async def _time_requests(
    pool: Pool, worker: WorkerProcess, urls: Sequence[str]
) -> tuple[float, float]:
    """The share of a request's time that is spent on the CPU, and that time."""
    # The first round pays for lazy imports, connections and caches, so it does not count.
    for url in urls:
        if await _request(pool, url) >= 300:
            pool.log.warning("--url %s gave a redirect, so that is what is measured", url)
    before = await _read_clocks(worker)
    rounds, until = 0, monotonic() + _SECONDS
    while rounds < _LEAST_ROUNDS or (rounds < _MOST_ROUNDS and monotonic() < until):
        rounds += 1
        for url in urls:
            await _request(pool, url)
    spent = _Clocks(*(b - a for a, b in zip(before, await _read_clocks(worker), strict=True)))
    if worker.has_ended or spent.requests <= 0 or spent.on_cpu <= 0:
        raise MeasuringError("the worker ended while it was being measured")
    # On a busy machine, waiting for a CPU would otherwise pass for waiting on I/O.
    seconds = max(spent.in_requests - spent.in_run_queue, spent.on_cpu)
    return spent.on_cpu / seconds, seconds / spent.requests


async def _request(pool: Pool, url: str) -> int:
    try:
        status = await asyncio.wait_for(fetch_status(pool, url), REQUEST_TIMEOUT)
    except TimeoutError:
        raise MeasuringError(f"--url {url} did not finish within {REQUEST_TIMEOUT:g}s") from None
    except (OSError, h11.RemoteProtocolError) as error:
        raise MeasuringError(f"--url {url} got no whole response: {error}") from None
    except (ValueError, h11.LocalProtocolError) as error:
        raise MeasuringError(f"--url {url} cannot be requested: {error}") from None
    if status >= 400:
        needs_host = status == 400 and url.startswith("/")
        hint = "; if the app checks the host, give a full URL" if needs_host else ""
        raise MeasuringError(f"--url {url} gave status {status}{hint}")
    return status


async def _read_clocks(worker: WorkerProcess) -> _Clocks:
    # The app can still be at work after its response, and only then is the request counted.
    give_up_at = monotonic() + REQUEST_TIMEOUT
    while worker.row.read(INFLIGHT) and monotonic() < give_up_at:
        await asyncio.sleep(0.005)
    return _Clocks(
        worker.row.read(SERVED),
        worker.row.read(LATENCY_SUM),
        precise_cpu_seconds(worker.pid) or 0.0,
        run_queue_seconds(worker.pid),
    )
