"""Asking the scaling policy how large a pool should be, and carrying out its answer."""

from __future__ import annotations

from math import inf
from time import monotonic
from typing import TYPE_CHECKING

from fpm.config.settings import PoolSettings
from fpm.ipc.messages import ACTIVE_INTERVAL
from fpm.ipc.scoreboard import ENDED_AT, INFLIGHT, ROWS
from fpm.master.pressure import PressureGauge
from fpm.master.queue import TICK
from fpm.master.timer import Timer
from fpm.policy.scaling import Demand, Memo, scale
from fpm.policy.sizing import default_workers
from fpm.system import resources, usage

if TYPE_CHECKING:
    from fpm.master.pool import Pool
    from fpm.master.worker_process import WorkerProcess

MOST_WORKERS = ROWS // 2 - 1  # each may have a draining worker beside it

_BUSY_INTERVAL = 0.05
_CEILING_GAP = 1.0  # a pool that is back at its ceiling within this long never left it
_CEILING_WARNING_INTERVAL = 60.0


class Scaler:
    def __init__(self, pool: Pool) -> None:
        self.chosen_size: int | None = None  # by `fpm scale`, TTIN or TTOU
        self._pool = pool
        self._default_size = 0
        self._memo = Memo()
        self._timer = Timer(pool.reconcile)
        self._gauge = PressureGauge(pool)
        self._is_at_ceiling = False
        self._left_ceiling_at = self._warned_at = -inf
        self._ran_at = self._active_until = 0.0

    @property
    def max_children(self) -> int:
        settings = self._pool.settings
        if settings.pm == "static":
            return self.chosen_size or settings.pm_max_children or self._default_size or 1
        return max(settings.pm_max_children, self.chosen_size or 0)

    @property
    def size(self) -> int:
        """The slots that count towards `process.max`."""
        return sum(not slot.is_probe for slot in self._pool.slots.values())

    @property
    def is_starved(self) -> bool:
        """Whether the pool wants a worker, and `process.max` leaves it none."""
        return self._is_at_ceiling and not self.size

    def nudge(self, change: int) -> None:
        """TTIN and TTOU: move a static pool's size, or another pool's minimum."""
        pool = self._pool
        room = min(pool.site.room_for(pool), MOST_WORKERS)
        if pool.settings.pm == "static":
            self.chosen_size = max(min(min(self.max_children, room) + change, room), 1)
        elif change > 0:
            self.chosen_size = min(max(self.size, self.chosen_size or 0) + change, room)
        else:
            self.chosen_size = max((self.chosen_size or 0) + change, 0) or None
        pool.soon()

    def choose_default_size(self, first: WorkerProcess, interface: str) -> None:
        """A pool that names no size gets one once its first worker can be measured."""
        if not self._pool.settings.pm_max_children and not self._default_size:
            memory = usage.private_memory(first.pid) or 0
            cpus, free = resources.cpu_count(), resources.available_memory()
            self._default_size, reason = default_workers(interface, cpus, free, memory)
            self._pool.log.notice("%d worker(s) by default: %s", self._default_size, reason)

    def forget_size_if_changed(self, new: PoolSettings) -> None:
        """An operator's size outlasts a reload, unless that brings a size of its own."""
        old = self._pool.settings
        if (old.pm, old.pm_max_children) != (new.pm, new.pm_max_children):
            self.chosen_size = None
            self._memo = Memo()

    def note_activity(self) -> None:
        if self._pool.settings.pm != "static":
            self._active_until = monotonic() + ACTIVE_INTERVAL + 2 * _BUSY_INTERVAL
            self._timer.bring_forward(self._ran_at + TICK)

    def close(self) -> None:
        self._timer.cancel()

    def run(self, now: float) -> None:
        pool = self._pool
        self._ran_at = now
        demand = self._demand(now)
        decision = scale(demand, pool.settings, self._memo, now)
        self._memo = decision.memo
        self._note_ceiling(decision.at_ceiling, demand.ceiling, now)
        retire = [number for number in decision.retire if not pool.slots[number].is_probe]
        if decision.reason and pool.has_started and (retire or not decision.retire):
            size = demand.size + decision.grow - len(retire)
            text = f"{demand.size} -> {size} workers: {decision.reason}"
            is_routine = pool.settings.pm in ("dynamic", "ondemand")
            (pool.log.info if is_routine else pool.log.notice)("%s", text)
            pool.ledger.event("scale", text)
        for _ in range(decision.grow):
            pool.add_slot()
        for number in retire:
            pool.remove_slot(number, decision.reason)
        is_busy = pool.settings.pm != "static" and (demand.inflight or now < self._active_until)
        self._timer.set(min(decision.recheck_at or inf, now + _BUSY_INTERVAL if is_busy else inf))

    def _note_ceiling(self, is_at_ceiling: bool, ceiling: int, now: float) -> None:
        pool = self._pool
        if self._is_at_ceiling:
            self._left_ceiling_at = now
        elif is_at_ceiling and now - self._left_ceiling_at > _CEILING_GAP:
            pool.ledger.ceiling_reached += 1
            if now - self._warned_at > _CEILING_WARNING_INTERVAL:
                self._warned_at = now
                limit = "pm.max_children" if ceiling == self.max_children else "process.max"
                pool.log.warning(
                    "the pool has reached %s, with %d worker(s); consider raising it",
                    limit,
                    ceiling,
                )
        self._is_at_ceiling = is_at_ceiling

    def _demand(self, now: float) -> Demand:
        pool = self._pool
        settings = pool.settings
        serving = pool.serving()
        inflight = {worker: int(worker.row.read(INFLIGHT)) for worker in serving}
        pool.queue.catch_up()  # or a request that a worker has just taken would count twice
        pool.ledger.note_busy(sum(map(bool, inflight.values())))
        return Demand(
            size=len(pool.slots),
            starting=len(pool.slots) - len(serving),
            idle={w.slot: w.row.read(ENDED_AT) for w, count in inflight.items() if not count},
            draining=len(pool.draining()),
            waiting=pool.queue.depth,
            concurrency=pool.concurrency,
            inflight=sum(inflight.values()),
            floor=self.max_children if settings.pm == "static" else self.chosen_size or 0,
            ceiling=min(self.max_children, pool.site.room_for(pool), MOST_WORKERS),
            pressure=self._gauge.read(now, serving) if settings.pm == "adaptive" else None,
            slots=pool.slots.keys(),
            unserved={number for number, slot in pool.slots.items() if slot.worker is None},
        )
