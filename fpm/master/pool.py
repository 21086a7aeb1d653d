"""A pool: its slots, and the workers in them.

Whatever happens only changes state and calls `soon`. `reconcile` then does what is needed.
"""

from dataclasses import dataclass, field
from itertools import count
from math import inf
from time import monotonic
from typing import Protocol

from fpm.config.settings import PoolSettings
from fpm.ipc.scoreboard import Scoreboard, Tally
from fpm.master.child import Reaper
from fpm.master.doorman import Doorman
from fpm.master.generation import Generation
from fpm.master.health import Health
from fpm.master.holdings import Holdings
from fpm.master.ledger import Ledger
from fpm.master.lineage import Lineage
from fpm.master.logs.error_log import pool_log
from fpm.master.overseer import Overseer
from fpm.master.queue import Queue
from fpm.master.replies import Replies
from fpm.master.scaler import Scaler
from fpm.master.shutdown import Shutdown
from fpm.master.snapshots import snapshot_of
from fpm.master.sockets import Door
from fpm.master.timer import Timer
from fpm.master.worker_process import WorkerProcess
from fpm.policy.backoff import Backoff
from fpm.policy.rollout import SlotState, plan_rollout
from fpm.system.listeners import Listener

_URGENT_REASONS = ("reload", "max_memory")


class Site(Protocol):
    """What a pool needs of the master."""

    reaper: Reaper
    holdings: Holdings

    @property
    def stop_timeout(self) -> float: ...

    def room_for(self, pool: "Pool") -> int:
        """The most workers that `process.max` leaves this pool."""

    def is_served(self, listener: Listener) -> bool: ...

    def is_wanted(self, listener: Listener) -> bool:
        """Whether some pool serves it, or is about to."""

    def release_unused(self) -> None: ...

    def on_memory_fault(self) -> None: ...

    def on_pool_change(self) -> None: ...


@dataclass
class Slot:
    is_probe: bool = False  # it is there only to show that the code starts
    worker: WorkerProcess | None = None
    successor: WorkerProcess | None = None  # forked, and not yet ready
    backoff: Backoff = field(default_factory=Backoff)
    restarts: int = 0


class Pool:
    def __init__(self, site: Site, settings: PoolSettings, doors: list[Door]) -> None:
        self.site = site
        self.settings = settings
        self.log = pool_log(settings.name)
        self.interface = ""
        self.slots: dict[int, Slot] = {}
        self.workers: dict[int, WorkerProcess] = {}  # all of them, by scoreboard row
        self.has_started = self.has_ended = False
        self.is_provisional = False  # a reload is adding it, and removes it if it fails
        self.scoreboard = Scoreboard.create()
        self.ledger = Ledger(settings.name, site.holdings.events.record)
        self.replies = Replies(settings, lambda: snapshot_of(self))
        self.queue = Queue(
            settings, self.scoreboard, self.ledger, self.replies, self._on_queue_change
        )
        self.doorman = Doorman(self.queue, self.scoreboard)
        self.health = Health(self.ledger, self.workers.values)
        self.scaler = Scaler(self)
        self.overseer = Overseer(self)
        self._timer = Timer(self.reconcile)
        self._shutdown: Shutdown | None = None
        self.lineage = Lineage(self, settings, doors)
        self.adopt(settings)
        # A listener that this pool takes over stays with its old pool until the app has started.
        self.lineage.open_doors([door for door in doors if not site.is_served(door.listener)])
        self.soon()

    # What others ask

    @property
    def current(self) -> Generation:
        return self.lineage.current

    @property
    def candidate(self) -> Generation | None:
        return self.lineage.candidate

    @property
    def stop_deadline(self) -> float | None:
        return self._shutdown.deadline if self._shutdown else None

    def serving(self) -> list[WorkerProcess]:
        return [slot.worker for slot in self.slots.values() if slot.worker is not None]

    def draining(self) -> list[WorkerProcess]:
        return [worker for worker in self.workers.values() if worker.draining_since is not None]

    def outdated(self) -> list[WorkerProcess]:
        return [worker for worker in self.serving() if worker.generation is not self.current]

    @property
    def concurrency(self) -> int:
        return self.settings.max_concurrency if self.interface == "asgi" else self.settings.threads

    @property
    def is_failing(self) -> bool:
        if not self.current.failure or self.serving():
            return False
        # At the first start, one worker's failure is not the pool's while another may succeed.
        first_tries = (s.successor and not s.backoff.retry_at for s in self.slots.values())
        return self.current.is_proven or not any(first_tries)

    def tally(self) -> Tally:
        return sum((worker.row.tally() for worker in self.workers.values()), self.ledger.departed)

    def listeners(self) -> set[Listener]:
        return set() if self._shutdown else self.lineage.listeners()

    # Orders

    def reload(self, settings: PoolSettings, doors: list[Door]) -> Generation:
        generation = self.lineage.propose(settings, doors)
        self.ledger.event("reload", f"generation {generation.number}")
        for slot in self.slots.values():
            slot.backoff = Backoff()
        self.soon()
        return generation

    def adopt(self, settings: PoolSettings) -> None:
        if settings.name != self.settings.name:
            self.log.notice("renamed to %s", settings.name)
            self.log = pool_log(settings.name)
            self.ledger.rename(settings.name)
        self.settings = self.queue.settings = settings
        self.replies.configure(settings)
        self._open_slowlog()

    def mark_due(self, worker: WorkerProcess, reason: str) -> None:
        if worker.due is None or reason in _URGENT_REASONS:
            worker.due = (worker.due[0] if worker.due else monotonic(), reason)
            self.soon()

    def add_slot(self, is_probe: bool = False) -> None:
        self.slots[next(number for number in count() if number not in self.slots)] = Slot(is_probe)

    def remove_slot(self, number: int, reason: str) -> None:
        slot = self.slots.pop(number)
        for worker in (slot.worker, slot.successor):
            if worker is not None:
                self.overseer.retire(worker, reason)

    def reopen_logs(self) -> None:
        if self._shutdown and self._shutdown.is_over:
            return
        self._open_slowlog()
        for worker in self.workers.values():
            if path := worker.settings.access_log:
                worker.replace_access_log(self.site.holdings.access_logs[path])

    def _open_slowlog(self) -> None:
        try:
            self.health.configure(self.settings)
        except OSError as error:
            self.log.error("cannot open %s: %s", self.settings.slowlog, error.strerror)

    def stop(self, deadline: float) -> None:
        if self._shutdown is None:
            self._shutdown = Shutdown(self, deadline)
            self._shutdown.begin()
            self.soon()

    def kill(self) -> None:
        self.stop(monotonic())
        assert self._shutdown is not None
        self._shutdown.cut_short()

    # Bringing the processes in line

    def soon(self) -> None:
        if not self.has_ended:
            self._timer.bring_forward(0.0)

    def _on_queue_change(self) -> None:
        if self.queue.depth and self.stop_deadline is None:
            if self.queue.oldest_wait(monotonic()) > 0.01:
                self.ledger.note_busy(len(self.serving()))
            self.scaler.note_activity()

    def reconcile(self) -> None:
        if self.has_ended:
            return
        now = monotonic()
        shutdown = self._shutdown
        self._timer.bring_forward(shutdown.proceed(now) if shutdown else self._keep_serving(now))
        self.lineage.dismiss_unused(keep_live=not (shutdown and shutdown.is_over))
        if not self.lineage.doors and not self.replies.tasks:
            self.has_ended = True
            self._timer.cancel()
        self.site.on_pool_change()

    def _keep_serving(self, now: float) -> float:
        self.lineage.roll_back_if_failed()
        recheck_at = min(generation.keep_template(now) for generation in self.lineage.live())
        if self.queue.depth or not any(slot.is_probe for slot in self.slots.values()):
            self.scaler.run(now)
        if not self.slots and (self.current.failure or not self.current.is_proven):
            self.add_slot(is_probe=True)
        has_never_loaded = self.is_failing and not self.current.is_proven
        self.queue.closed_reason = "the app has not loaded" if has_never_loaded else ""
        if not self.has_started and self.current.is_proven:
            self.has_started = all(s.worker or s.backoff.retry_at for s in self.slots.values())
        return min(recheck_at, self._age(now), self._roll(now))

    def _age(self, now: float) -> float:
        lifetime = self.settings.pm_max_lifetime or inf
        for worker in self.serving():
            if now >= worker.born + lifetime:
                self.mark_due(worker, "max_lifetime")
        return min((w.born + lifetime for w in self.serving() if w.due is None), default=inf)

    def _roll(self, now: float) -> float:
        """Fill empty slots, and give the next due slot its turn."""
        lineage = self.lineage
        newest = self.candidate if self.candidate and self.candidate.can_fork else self.current
        for slot in self.slots.values():
            if newest is not self.current and slot.worker and slot.successor:
                lineage.give_up_on(slot.successor)  # newer code is about to have its turn
                slot.successor = None
        draining = self.draining()
        rollout = plan_rollout(
            [_state_of(number, slot, newest) for number, slot in self.slots.items()],
            [worker.draining_since or now for worker in draining],
            self.settings.pm_max_draining or self.scaler.max_children,
            now,
        )
        for number in rollout.fill:
            self.slots[number].successor = self.overseer.start(number, self.current)
        if newest is self.current:
            if rollout.replace is not None:
                self.slots[rollout.replace].successor = self.overseer.start(rollout.replace, newest)
        elif lineage.trial is None and (rollout.replace is not None or not self.serving()):
            number = min(self.slots, default=0) if rollout.replace is None else rollout.replace
            lineage.trial = self.overseer.start(number, newest)
        if rollout.hurry_oldest_drain:
            oldest = min(draining, key=lambda worker: worker.draining_since or now)
            if now + (self.site.stop_timeout or inf) < oldest.deadline:
                oldest.drain(now + self.site.stop_timeout, keep_websockets=False)
        return rollout.recheck_at


def _state_of(number: int, slot: Slot, newest: Generation) -> SlotState:
    due = slot.worker.due if slot.worker else None
    if slot.worker is not None and slot.worker.generation is not newest:
        due = (0.0, "reload")  # ahead of every other reason, which it also serves
    return SlotState(
        number,
        is_served=slot.worker is not None,
        is_starting=slot.successor is not None,
        due_since=due[0] if due else None,
        is_urgent=due is not None and due[1] in _URGENT_REASONS,
        retry_at=slot.backoff.retry_at,
    )
