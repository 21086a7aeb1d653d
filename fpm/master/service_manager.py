"""Telling systemd, where it listens, that the master is alive and how busy it is."""

import asyncio
import contextlib
import os
from collections.abc import Callable, Iterator

from fpm.master.master import Master
from fpm.system import systemd


@contextlib.contextmanager
def reporting(master: Master) -> Iterator[None]:
    duties = {
        _show_life: systemd.watchdog_interval(),
        lambda: _show_status(master): master.settings.systemd_interval,
    }
    tasks = [
        asyncio.create_task(_repeat(duty, interval))
        for duty, interval in duties.items()
        if interval and "NOTIFY_SOCKET" in os.environ
    ]
    try:
        yield
    finally:
        for task in tasks:
            task.cancel()


async def _repeat(duty: Callable[[], None], interval: float) -> None:
    while True:
        duty()
        await asyncio.sleep(interval)


def _show_life() -> None:
    systemd.notify(watchdog=1)


def _show_status(master: Master) -> None:
    pools = master.snapshot()
    states = [worker.state for pool in pools for worker in pool.workers]
    systemd.notify(
        status=f"Processes active: {states.count('busy')}, idle: {states.count('idle')}, "
        f"Requests: {sum(pool.requests_total for pool in pools)}, "
        f"queued: {sum(pool.queue_depth for pool in pools)}"
    )
