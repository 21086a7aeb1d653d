"""Slow and hung requests: logging them, and ending a worker whose own watchdog cannot run."""

import asyncio
import time
from collections.abc import Callable, Iterable
from math import inf
from time import monotonic

from fpm.config.settings import PoolSettings
from fpm.ipc.scoreboard import INFLIGHT, WATCHDOG_DUE
from fpm.ipc.snapshot import Stack
from fpm.master.ledger import Ledger
from fpm.master.logs.log_file import LogFile, replace_log
from fpm.master.timer import Timer
from fpm.master.worker_process import WorkerProcess
from fpm.system.logfiles import printable

# A watchdog this late is taken to be shut out by a C call that holds the GIL.
_LATE_FOR_LOGGING = 0.25
_LATE_FOR_KILLING = 1.0
_LAST_CHANCE = 0.5
_CHECKS_PER_LIMIT = 4


class Health:
    def __init__(self, ledger: Ledger, workers: Callable[[], Iterable[WorkerProcess]]) -> None:
        self.interface = ""
        self._ledger = ledger
        self._workers = workers
        self._slowlog: LogFile | None = None
        self._interval = inf
        self._timer = Timer(self._check)
        self._examinations: dict[WorkerProcess, asyncio.Task[None]] = {}

    def configure(self, settings: PoolSettings) -> None:
        """Also reopens the slow log. May raise OSError."""
        limits = (
            settings.timeout,
            settings.request_terminate_timeout,
            settings.request_slowlog_timeout,
        )
        self._interval = max(min(limit or inf for limit in limits) / _CHECKS_PER_LIMIT, 0.1)
        self._timer.bring_forward(monotonic() + self._interval)
        self._slowlog = replace_log(self._slowlog, settings.slowlog)

    def close(self) -> None:
        self._timer.cancel()
        if self._slowlog is not None:
            self._slowlog.close()

    def note_slow(self, worker: WorkerProcess, began: float, stack: Stack, is_echo: bool) -> None:
        """`is_echo`: the master may have logged this already, while the worker could not."""
        if is_echo and began == worker.slow_request:
            return
        self._ledger.slow_requests += 1
        summary = f"child {worker.pid}, {_describe(stack)} is too slow"
        if self._slowlog is None:
            worker.log.warning("%s", "\n".join([summary, *map(printable, stack.frames)]))
            return
        worker.log.warning("%s; its stack is in the slow log", summary)
        settings = worker.settings
        lines = [
            "",
            f"[{time.strftime('%d-%b-%Y %H:%M:%S')}]  [pool {settings.name}] pid {worker.pid}",
            f"script_filename = {settings.app}",
            f"request = {_describe(stack)}",
            *stack.frames,
        ]
        self._slowlog.write("".join(f"{printable(line)}\n" for line in lines).encode())

    def note_timeout(self, worker: WorkerProcess, directive: str, stack: Stack) -> None:
        self._ledger.request_timeouts += 1
        summary = f"{_describe(stack)} timed out ({directive})"
        worker.log.error(
            "%s", "\n".join([f"child {worker.pid}, {summary}", *map(printable, stack.frames)])
        )
        self._ledger.event("timeout", directive, worker.slot, worker.pid)

    def _check(self) -> None:
        now = monotonic()
        self._timer.set(now + self._interval)
        for worker in self._workers():
            due = worker.row.read(WATCHDOG_DUE)
            is_late = due and now - due > _LATE_FOR_LOGGING
            is_alive = worker.is_ready and not worker.failure
            if is_late and is_alive and worker not in self._examinations:
                self._examinations[worker] = asyncio.create_task(self._examine(worker, due))

    async def _examine(self, worker: WorkerProcess, due: float) -> None:
        try:
            settings, late = worker.settings, monotonic() - due
            request = worker.row.request(monotonic()) if worker.row.read(INFLIGHT) else None
            began, age = (request[0], request[1].seconds) if request else (0.0, 0.0)
            if self.interface == "asgi":
                age = min(age, late)  # the oldest request may be a WebSocket, which has no limit
            if age > (settings.request_slowlog_timeout or inf) and began != worker.slow_request:
                worker.slow_request = began
                self.note_slow(worker, began, await _app_stack(worker), is_echo=False)
            if late > (settings.timeout or inf) + _LATE_FOR_KILLING:
                await self._put_down(worker, due, "timeout")
            elif late > _LATE_FOR_KILLING and age > (settings.request_terminate_timeout or inf):
                await self._put_down(worker, due, "request_terminate_timeout")
        finally:
            del self._examinations[worker]

    async def _put_down(self, worker: WorkerProcess, due: float, directive: str) -> None:
        # The whole server may have been paused, and this worker be about to run again.
        await asyncio.sleep(_LAST_CHANCE)
        if worker.has_ended or worker.row.read(WATCHDOG_DUE) != due:
            return
        stack = await _app_stack(worker)
        if not worker.has_ended:
            self.note_timeout(worker, directive, stack)
            worker.kill(f"a call that holds the GIL outlasted {directive}")


async def _app_stack(worker: WorkerProcess) -> Stack:
    """The frames of each thread that may hold the GIL, since the dump does not say which does."""
    first, *others = await worker.stacks_by_signal() or [Stack("", None, [])]
    depth = worker.settings.request_slowlog_trace_depth or None
    frames = first.frames[:depth]
    # Threads that stand at the same place are shown once.
    for other in dict.fromkeys(tuple(stack.frames[:depth]) for stack in others):
        if [*other] != first.frames[:depth] and "fpm/worker/threaded.py" not in other[0]:
            frames += ["another thread:", *other]
    return Stack(first.name, first.request, frames)


def _describe(stack: Stack) -> str:
    if (request := stack.request) is None:
        return "the main thread"
    return printable(f'"{request.method} {request.uri}" ({request.seconds:.3f}s)')
