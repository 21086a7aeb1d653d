"""The master: it keeps the pools, and carries out what signals and the admin API ask."""

import asyncio
import sys
from collections import deque
from collections.abc import AsyncIterator, Callable
from math import inf
from time import monotonic

from fpm.config.settings import Config, GlobalSettings
from fpm.ipc.scoreboard import INFLIGHT
from fpm.ipc.snapshot import PoolSnapshot, WorkerStacks
from fpm.master.admin.server import AdminServer
from fpm.master.child import Reaper
from fpm.master.controls import ControlError
from fpm.master.holdings import Holdings
from fpm.master.invocation import Invocation
from fpm.master.logs.error_log import log
from fpm.master.pool import Pool
from fpm.master.reload import Reload
from fpm.master.scaler import MOST_WORKERS
from fpm.master.snapshots import snapshot_of
from fpm.master.sockets import Door
from fpm.master.timer import Timer
from fpm.system import systemd
from fpm.system.listeners import Listener


class Master:
    def __init__(self, invocation: Invocation, config: Config, holdings: Holdings) -> None:
        self.invocation = invocation
        self.config = config  # the latest that was accepted
        self.holdings = holdings
        self.reaper = Reaper()
        self.admin = AdminServer(self)
        self.pools: dict[str, Pool] = {}
        self.reloads: set[Reload] = set()
        self.latest_full_reload: Reload | None = None
        self.is_stopping = False
        self.reserved: list[list[Door]] = []  # for pools that are about to be given them
        self._leaving: list[Pool] = []
        self._changed = asyncio.Event()
        self._stop_timer = Timer(self._stop_pools)
        self._memory_faults: deque[float] = deque()
        self._claims = (0, 0)  # on process.max: slots, and pools that wait for their first

    @property
    def settings(self) -> GlobalSettings:
        return self.config.settings

    @property
    def has_ended(self) -> bool:
        return self.is_stopping and not self.pools and not self._leaving

    async def until(self, condition: Callable[[], object]) -> None:
        while not condition():
            await self.next_change()

    async def next_change(self) -> None:
        await self._changed.wait()

    def serve_admin(self) -> None:
        listener = self.holdings.admin_listener
        self.admin.listen_on(listener.socket if listener else None, self.settings.admin_token)

    def start_pools(self, doors: list[list[Door]]) -> None:
        """Start those of the first settings, given the doors of each."""
        self.reserved = doors
        for settings, its_doors in zip(self.config.pools, doors, strict=True):
            self.pools[settings.name] = Pool(self, settings, its_doors)
        self.reserved = []

    def remove_pool(self, name: str) -> None:
        pool = self.pools.pop(name)
        self._leaving.append(pool)
        pool.stop(monotonic() + (self.stop_timeout or inf))

    def _every_pool(self) -> list[Pool]:
        return [*self.pools.values(), *self._leaving]

    # What pools ask

    @property
    def stop_timeout(self) -> float:
        return self.settings.process_control_timeout

    def room_for(self, pool: Pool) -> int:
        if not self.settings.process_max:
            return sys.maxsize
        others = [other.scaler for other in self.pools.values() if other is not pool]
        free = self.settings.process_max - sum(other.size for other in others)
        # A pool gives up all but its last worker to pools that want one and have none.
        return max(free - sum(other.is_starved for other in others), min(free, 1), 0)

    def _wanted_listeners(self) -> set[Listener]:
        reserved = {door.listener for doors in self.reserved for door in doors}
        return reserved.union(*(pool.listeners() for pool in self.pools.values()))

    def is_wanted(self, listener: Listener) -> bool:
        return listener in self._wanted_listeners()

    def is_served(self, listener: Listener) -> bool:
        return any(listener in pool.listeners() for pool in self.pools.values())

    def release_unused(self) -> None:
        if not self.reserved:
            pools = self._every_pool()
            watched = {door.listener for pool in pools for door in pool.doorman.doors}
            logs = (each.settings.access_log for pool in pools for each in pool.lineage.doors)
            self.holdings.close_all_but(self._wanted_listeners() | watched, logs)

    def on_memory_fault(self) -> None:
        threshold = self.settings.emergency_restart_threshold
        interval = self.settings.emergency_restart_interval
        if not threshold or not interval or self.is_stopping:
            return
        faults = self._memory_faults
        faults.append(monotonic())
        while faults[0] < faults[-1] - interval:
            faults.popleft()
        if len(faults) >= threshold:
            log.warning("%d workers died of memory faults within %gs", len(faults), interval)
            faults.clear()
            asyncio.get_running_loop().call_soon(self.reload, None)

    def on_pool_change(self) -> None:
        for name, pool in list(self.pools.items()):
            if pool.settings.name not in self.pools:  # a reload has renamed it
                self.pools[pool.settings.name] = self.pools.pop(name)
        self._leaving = [pool for pool in self._leaving if not pool.has_ended]
        if self.settings.process_max:
            scalers = [pool.scaler for pool in self.pools.values()]
            before = self._claims
            self._claims = (sum(s.size for s in scalers), sum(s.is_starved for s in scalers))
            if self._claims[0] < before[0] or self._claims[1] != before[1]:
                for pool in self.pools.values():
                    pool.soon()
        self._changed.set()
        self._changed.clear()

    # What operators ask

    def snapshot(self) -> list[PoolSnapshot]:
        leaving = {pool.settings.name: pool for pool in self._leaving}
        return [snapshot_of(pool) for pool in (leaving | self.pools).values()]

    def is_ready(self) -> bool:
        # A pool that a reload is adding takes no traffic away from those that serve.
        pools = [pool for pool in self.pools.values() if pool.has_started or not self.reloads]
        can_serve = (pool.has_started and not pool.is_failing for pool in pools)
        return not self.is_stopping and bool(pools) and all(can_serve)

    def reload(self, pool: str | None) -> AsyncIterator[str]:
        return Reload(self, pool).progress()

    def scale(self, pool: str | None, workers: int) -> None:
        chosen, *others = self._choose(pool)
        if others:
            raise ControlError(f"name the pool to scale: {', '.join(self.pools)}")
        if workers > self.room_for(chosen):
            raise ControlError(f"process.max leaves room for {self.room_for(chosen)} worker(s)")
        if workers > MOST_WORKERS:
            raise ControlError(f"a pool has at most {MOST_WORKERS} workers")
        chosen.scaler.chosen_size = workers
        chosen.soon()

    def scale_by(self, change: int) -> None:
        for pool in self.pools.values():
            pool.scaler.nudge(change)

    def recycle(self, pool: str | None, slot: int | None) -> None:
        pools = self._choose(pool)
        if slot is not None and len(pools) > 1:
            raise ControlError(f"name the slot's pool: {', '.join(self.pools)}")
        if slot is not None and slot not in pools[0].slots:
            raise ControlError(f"pool {pools[0].settings.name} has no slot {slot}")
        for each in pools:
            for worker in each.serving():
                if slot in (None, worker.slot):
                    each.mark_due(worker, "operator")

    def _choose(self, name: str | None) -> list[Pool]:
        if self.is_stopping:
            raise ControlError("the master is stopping")
        if name is not None and name not in self.pools:
            raise ControlError(f"there is no pool {name!r}; there is {', '.join(self.pools)}")
        return [self.pools[name]] if name is not None else list(self.pools.values())

    async def stacks(self) -> list[WorkerStacks]:
        workers = [
            worker
            for pool in self._every_pool()
            for worker in sorted(pool.workers.values(), key=lambda worker: worker.slot)
            if worker.is_ready and (worker.row.read(INFLIGHT) or pool.interface == "asgi")
        ]
        answers = await asyncio.gather(*(worker.stacks() for worker in workers))
        return [
            WorkerStacks(worker.settings.name, worker.slot, worker.pid, stacks)
            for worker, stacks in zip(workers, answers, strict=True)
            if stacks
        ]

    def reopen_logs(self) -> None:
        self.holdings.reopen_logs(self.settings)
        for pool in self._every_pool():
            pool.reopen_logs()
        log.notice("the logs have been reopened")

    def stop(self, delay: float | None = None) -> None:
        """Stop gracefully, after `stop_delay` unless another delay is given."""
        delay = self.settings.stop_delay if delay is None else delay
        if not self.is_stopping:
            self.is_stopping = True
            log.notice("stopping%s", f" in {delay:g}s (stop_delay)" if delay else "")
            self.holdings.events.record("stop")
            systemd.notify(stopping=1)
        self._stop_timer.bring_forward(monotonic() + delay)

    def _stop_pools(self) -> None:
        for name in list(self.pools):
            self.remove_pool(name)
        self.on_pool_change()

    def kill(self) -> None:
        log.warning("stopping at once")
        self._stop_pools()
        for pool in self._leaving:
            pool.kill()
