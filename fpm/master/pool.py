"""A pool: its slots, the workers in them, and the generations that those are forked from."""

import asyncio
import contextlib
import os
import signal
from dataclasses import dataclass, field
from itertools import count
from math import inf
from time import monotonic
from typing import Protocol

from fpm.config.settings import PoolSettings
from fpm.ipc.messages import Active, Due, Leaving, Message, Ready, ReplaceAccessLog, Slow, TimedOut
from fpm.ipc.scoreboard import MASTER_ROW, ROWS, ROWS_USED, Scoreboard, Tally
from fpm.master.child import Reaper
from fpm.master.doorman import Doorman
from fpm.master.generation import Generation
from fpm.master.health import Health
from fpm.master.ledger import Ledger
from fpm.master.logs.error_log import pool_log
from fpm.master.queue import Queue
from fpm.master.replies import Replies
from fpm.master.scaler import Scaler
from fpm.master.snapshots import snapshot_of
from fpm.master.sockets import Door, access_of
from fpm.master.timer import Timer
from fpm.master.worker_process import WorkerProcess
from fpm.policy.backoff import Backoff
from fpm.policy.rollout import SlotState, plan_rollout
from fpm.system.listeners import Listener, ListenError
from fpm.system.logfiles import open_log
from fpm.system.processes import describe_exit
from fpm.system.resources import oom_kills

_URGENT_REASONS = ("reload", "max_memory")
_STARTING_GRACE = 1.0  # at a stop, for a worker that is nearly ready


class Site(Protocol):
    """What a pool needs of the master."""

    reaper: Reaper

    @property
    def stop_timeout(self) -> float: ...

    def record(self, type: str, pool: str | None, slot: int | None, pid: int | None, reason: str) -> None: ...

    def room_for(self, pool: "Pool") -> int:
        """The most workers that `process.max` leaves this pool."""

    def is_wanted(self, listener: Listener) -> bool: ...

    def on_memory_fault(self) -> None: ...

    def on_pool_change(self) -> None: ...


@dataclass
class Slot:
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
        self.stop_deadline: float | None = None
        self.scoreboard = Scoreboard.create()
        self.ledger = Ledger(settings.name, site.record)
        self.replies = Replies(settings, lambda: snapshot_of(self))
        self.queue = Queue(settings, self.scoreboard, self.ledger, self.replies, self._on_queue_change)
        self.doorman = Doorman(self.queue, self.scoreboard)
        self.health = Health(self.ledger, self.workers.values)
        self.scaler = Scaler(self)
        self._timer = Timer(self.reconcile)
        self._numbers = count(1)
        self._stopped_at = inf
        self.doors: dict[Generation, list[Door]] = {}  # has each generation that is not over
        self.current = self._new_generation(settings, doors)
        self.candidate: Generation | None = None  # of a reload, until one of its workers is ready
        self._candidate_since = 0.0
        self._adopt(self.current)

    # What others ask

    def serving(self) -> list[WorkerProcess]:
        return [slot.worker for slot in self.slots.values() if slot.worker is not None]

    def draining(self) -> list[WorkerProcess]:
        return [worker for worker in self.workers.values() if worker.draining_since is not None]

    @property
    def concurrency(self) -> int:
        return self.settings.max_concurrency if self.interface == "asgi" else self.settings.threads

    @property
    def is_failing(self) -> bool:
        return bool(self.current.failure) and not self.serving()

    def tally(self) -> Tally:
        return sum((worker.row.tally() for worker in self.workers.values()), self.ledger.departed)

    def note_busy(self, busy: int) -> None:
        self.ledger.busy_peak = max(self.ledger.busy_peak, busy)

    def wants(self, listener: Listener) -> bool:
        generations = [self.current, self.candidate] if self.stop_deadline is None else []
        return any(door.listener is listener for g in generations if g for door in self.doors[g])

    # Orders

    def reload(self, settings: PoolSettings, doors: list[Door]) -> Generation:
        """Begin a generation, in place of any that is still on trial."""
        self._drop_candidate()
        self.candidate = self._new_generation(settings, doors)
        self._candidate_since = monotonic()
        self.ledger.event("reload", f"generation {self.candidate.number}")
        for slot in self.slots.values():
            slot.backoff = Backoff()
        self.soon()
        return self.candidate

    def mark_due(self, worker: WorkerProcess, reason: str) -> None:
        if worker.due is None or reason in _URGENT_REASONS:
            worker.due = (worker.due[0] if worker.due else monotonic(), reason)
            self.soon()

    def add_slot(self) -> None:
        self.slots[next(number for number in count() if number not in self.slots)] = Slot()

    def remove_slot(self, number: int, reason: str) -> None:
        slot = self.slots.pop(number)
        for worker in (slot.worker, slot.successor):
            if worker is not None:
                self._retire(worker, reason)

    def reopen_logs(self) -> None:
        try:
            self.health.configure(self.settings)
            for worker in self.workers.values():
                if worker.settings.access_log:
                    with _opened(worker.settings.access_log) as descriptors:
                        with contextlib.suppress(OSError):  # it is exiting
                            worker.channel.send(ReplaceAccessLog(), descriptors)
        except OSError as error:
            self.log.error("cannot open %s: %s", error.filename, error.strerror)

    def stop(self, deadline: float) -> None:
        if self.stop_deadline is not None:
            return
        self.stop_deadline, self._stopped_at = deadline, monotonic()
        self._drop_candidate()
        self._move_doors([])
        self.queue.give_last_call()
        self.queue.refresh()
        self.slots.clear()
        for worker in self.workers.values():
            worker.stop(deadline)
        self.soon()

    def kill(self) -> None:
        self.stop(monotonic())
        self.stop_deadline = monotonic()
        for worker in self.workers.values():
            worker.kill("the master was told to stop at once")
        self.soon()

    # Bringing the processes in line

    def soon(self) -> None:
        if not self.has_ended:
            self._timer.bring_forward(0.0)

    def _on_queue_change(self) -> None:
        if self.stop_deadline is not None:
            self.soon()
        elif self.queue.depth:
            self.note_busy(len(self.serving()) if self.queue.oldest_wait(monotonic()) > 0.01 else 0)
            self.scaler.note_activity()

    def reconcile(self) -> None:
        if self.has_ended:
            return
        now = monotonic()
        if self.stop_deadline is None:
            self._timer.bring_forward(self._keep_serving(now))
        else:
            self._timer.bring_forward(self._wind_down(now, self.stop_deadline))
        self._dismiss_unused_generations()
        self.site.on_pool_change()

    def _keep_serving(self, now: float) -> float:
        if self.candidate is not None and self.candidate.failure:
            self.log.error("the reload failed, and generation %d stays", self.current.number)
            self.ledger.event("rollback", self.candidate.failure.splitlines()[-1])
            self._drop_candidate()
        recheck_at = min(g.keep_template(now) for g in (self.current, self.candidate) if g)
        on_trial = self.candidate if self.candidate and self.candidate.can_fork else None
        if self.current.is_proven or self.settings.pm != "ondemand":
            self.scaler.run(now) if on_trial is None or self.slots else None
        if not self.slots and (on_trial or not self.current.is_proven):
            self.add_slot()  # only a worker can prove that the code starts
        self.queue.closed_reason = "" if self.current.is_proven or not self.is_failing else "the app has not loaded"
        if not self.has_started and self.current.is_proven and len(self.serving()) == len(self.slots):
            self.has_started = True
        return min(recheck_at, self._roll(on_trial or self.current, now))

    def _roll(self, newest: Generation, now: float) -> float:
        """Fill empty slots, and give the next due slot its turn."""
        if self.settings.pm_max_lifetime:
            for worker in self.serving():
                if now - worker.born >= self.settings.pm_max_lifetime:
                    self.mark_due(worker, "max_lifetime")
                else:
                    self._timer.bring_forward(worker.born + self.settings.pm_max_lifetime)
        draining = self.draining()
        rollout = plan_rollout(
            [self._state_of(number, slot, newest) for number, slot in self.slots.items()],
            [worker.draining_since or now for worker in draining],
            self.settings.pm_max_draining or self.scaler.max_children,
            now,
        )
        for number in rollout.fill:
            # One worker at a time tries new code. The rest are sure of the old.
            is_tried = any(worker.generation is newest for worker in self.workers.values())
            self._fork(number, self.current if is_tried else newest)
        if rollout.replace is not None:
            self._fork(rollout.replace, newest)
        if rollout.hurry_oldest_drain:
            oldest = min(draining, key=lambda worker: worker.draining_since or now)
            if now + (self.site.stop_timeout or inf) < oldest.deadline:
                oldest.drain(now + self.site.stop_timeout, keep_websockets=False)
        return rollout.recheck_at

    def _state_of(self, number: int, slot: Slot, newest: Generation) -> SlotState:
        due = slot.worker.due if slot.worker else None
        if slot.worker is not None and slot.worker.generation is not newest:
            due = (self._candidate_since - slot.worker.born * 0, "reload")
        return SlotState(
            number,
            is_served=slot.worker is not None,
            is_starting=slot.successor is not None,
            due_since=due[0] if due else None,
            is_urgent=due is not None and due[1] in _URGENT_REASONS,
            retry_at=slot.backoff.retry_at,
        )
