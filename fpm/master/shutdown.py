"""A pool's stop: what has arrived is served until the deadline, and then the pool closes."""

from __future__ import annotations

from time import monotonic
from typing import TYPE_CHECKING

from fpm.master.worker_process import STARTING_GRACE

if TYPE_CHECKING:
    from fpm.master.pool import Pool

_TICK = 0.02


class Shutdown:
    def __init__(self, pool: Pool, deadline: float) -> None:
        self.deadline = deadline
        self.is_over = False
        self._pool = pool
        self._began = monotonic()

    def begin(self) -> None:
        pool = self._pool
        pool.lineage.drop_candidate()
        pool.lineage.open_doors([])
        pool.queue.give_last_call()
        pool.queue.refresh()
        pool.slots.clear()
        for worker in pool.workers.values():
            worker.stop(self.deadline)

    def cut_short(self) -> None:
        self.deadline = monotonic()
        for worker in self._pool.workers.values():
            worker.kill("the master was told to stop at once")

    def proceed(self, now: float) -> float:
        """Return when to be called again."""
        if not self.is_over:
            self._wind_down(now)
        return now + _TICK

    def _wind_down(self, now: float) -> None:
        pool = self._pool
        can_serve = now < self.deadline and not pool.current.failure
        if pool.queue.depth and can_serve:
            self._serve_latecomers(now)
        elif not pool.queue.held and now >= self._began + STARTING_GRACE:
            for worker in pool.workers.values():
                if not worker.is_ready:
                    worker.kill("the pool is stopping")
        if not pool.workers:
            pool.queue.refresh()
            if not (pool.queue.held and can_serve):
                self.is_over = True
                parts = (pool.scaler, pool.doorman, pool.queue, pool.health, pool.replies)
                for part in (*parts, pool.scoreboard):
                    part.close()

    def _serve_latecomers(self, now: float) -> None:
        """Requests can be left when no worker is: in an ondemand pool, or after a crash."""
        pool = self._pool
        if all(worker.is_retired for worker in pool.workers.values()):
            pool.current.keep_template(now)
            if worker := pool.overseer.start(0, pool.current):
                worker.is_latecomer = True
                worker.stop(self.deadline)
