"""A pool: its slots, the workers in them, and the generations that those are forked from.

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
from fpm.master.logs.error_log import pool_log
from fpm.master.overseer import Overseer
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

_URGENT_REASONS = ("reload", "max_memory")
_STARTING_GRACE = 1.0  # at a stop, for a worker that is nearly ready
_CLOSING_TICK = 0.02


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
        self.stop_deadline: float | None = None
        self.scoreboard = Scoreboard.create()
        self.ledger = Ledger(settings.name, site.holdings.record_event)
        self.replies = Replies(settings, lambda: snapshot_of(self))
        self.queue = Queue(
            settings, self.scoreboard, self.ledger, self.replies, self._on_queue_change
        )
        self.doorman = Doorman(self.queue, self.scoreboard)
        self.health = Health(self.ledger, self.workers.values)
        self.scaler = Scaler(self)
        self.overseer = Overseer(self)
        self._timer = Timer(self.reconcile)
        self._numbers = count(1)
        self._stopped_at = inf
        self._is_closed = False
        self.doors: dict[Generation, list[Door]] = {}  # has each generation that is not over
        self.current = self._new_generation(settings, doors)
        self.candidate: Generation | None = None  # of a reload, until one of its workers is ready
        self.rollback_reason = ""
        # A listener that this pool takes over stays with its old pool until the app has started.
        self._adopt(settings, [door for door in doors if not site.is_served(door.listener)])
        self.soon()

    # What others ask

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
        return bool(self.current.failure) and not self.serving()

    def tally(self) -> Tally:
        return sum((worker.row.tally() for worker in self.workers.values()), self.ledger.departed)

    def listeners(self) -> set[Listener]:
        generations = [self.current, self.candidate] if self.stop_deadline is None else []
        return {door.listener for each in generations if each for door in self.doors[each]}

    # Orders

    def reload(self, settings: PoolSettings, doors: list[Door]) -> Generation:
        """Begin a generation, in place of any that is still on trial."""
        dropped, self.candidate = self.candidate, self._new_generation(settings, doors)
        self._abandon(dropped)
        self.ledger.event("reload", f"generation {self.candidate.number}")
        for slot in self.slots.values():
            slot.backoff = Backoff()
        self.soon()
        return self.candidate

    def prove(self, generation: Generation) -> None:
        """A worker of it is ready, so its code and settings are the pool's from now on."""
        generation.is_proven = True
        if generation is self.candidate:
            replaced, self.current, self.candidate = self.current, generation, None
            self.scaler.forget_size_if_changed(generation.settings)
            self._abandon(replaced)
        self._adopt(generation.settings, self.doors[generation])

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
        self._open_slowlog()
        for worker in self.workers.values():
            if path := worker.settings.access_log:
                worker.replace_access_log(self.site.holdings.access_logs[path])

    def stop(self, deadline: float) -> None:
        if self.stop_deadline is not None:
            return
        self.stop_deadline, self._stopped_at = deadline, monotonic()
        dropped, self.candidate = self.candidate, None
        self._abandon(dropped)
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

    # Generations

    def _new_generation(self, settings: PoolSettings, doors: list[Door]) -> Generation:
        site = self.site
        generation = Generation(
            next(self._numbers), settings, site.stop_timeout, site.reaper, self.soon
        )
        self.doors[generation] = doors
        return generation

    def _adopt(self, settings: PoolSettings, doors: list[Door]) -> None:
        self.settings = self.queue.settings = settings
        self.replies.configure(settings)
        self._open_slowlog()
        for door in doors:
            try:
                door.listener.configure(settings.listen_backlog, access_of(settings))
            except ListenError as error:
                self.log.error("%s", error)
        for door in doors:
            if door not in self.doorman.doors:
                self.log.notice("%s", door.describe())
        self._move_doors(doors)

    def _open_slowlog(self) -> None:
        try:
            self.health.configure(self.settings)
        except OSError as error:
            self.log.error("cannot open %s: %s", self.settings.slowlog, error.strerror)

    def _move_doors(self, doors: list[Door]) -> None:
        earlier = self.doorman.doors
        self.doorman.watch(doors)
        self._shut_unwanted(earlier)

    def _shut_unwanted(self, doors: list[Door]) -> None:
        for door in doors:
            if not self.site.is_wanted(door.listener) and door not in self.doorman.doors:
                self.doorman.shut(door)
        self.site.release_unused()

    def _abandon(self, generation: Generation | None) -> None:
        """Fork no more workers from it, and give up on those that have yet to start."""
        if generation is None:
            return
        for slot in self.slots.values():
            if slot.successor is not None and slot.successor.generation is generation:
                self.overseer.retire(slot.successor, f"generation {generation.number} is not used")
                slot.successor = None
        if generation.is_proven:
            return
        for worker in self.workers.values():
            if worker.generation is generation:
                worker.kill_at(monotonic() + _STARTING_GRACE, "its generation is not used")
        self._shut_unwanted(self.doors[generation])

    def _dismiss_unused_generations(self) -> None:
        used = {worker.generation for worker in self.workers.values()}
        if not self._is_closed:
            used |= {self.current, self.candidate or self.current}
        for generation in self.doors.keys() - used:
            generation.dismiss()
            if generation.template is None:
                del self.doors[generation]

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
        if self.stop_deadline is None:
            self._timer.bring_forward(self._keep_serving(now))
        else:
            self._timer.bring_forward(self._wind_down(now, self.stop_deadline))
        self._dismiss_unused_generations()
        if self._is_closed and not self.doors and not self.replies.tasks:
            self.has_ended = True
            self._timer.cancel()
        self.site.on_pool_change()

    def _keep_serving(self, now: float) -> float:
        if self.candidate is not None and self.candidate.failure:
            self._roll_back(self.candidate)
        recheck_at = min(each.keep_template(now) for each in (self.current, self.candidate) if each)
        on_trial = self.candidate if self.candidate and self.candidate.can_fork else None
        if self.queue.depth or not any(slot.is_probe for slot in self.slots.values()):
            self.scaler.run(now)
        if not self.slots and (on_trial or not self.current.is_proven):
            self.add_slot(is_probe=True)
        has_never_loaded = self.is_failing and not self.current.is_proven
        self.queue.closed_reason = "the app has not loaded" if has_never_loaded else ""
        if not self.has_started and self.current.is_proven:
            self.has_started = all(s.worker or s.backoff.retry_at for s in self.slots.values())
        return min(recheck_at, self._age(now), self._roll(on_trial or self.current, now))

    def _roll_back(self, candidate: Generation) -> None:
        self.rollback_reason = candidate.failure
        self.log.error("the reload failed, and generation %d stays", self.current.number)
        self.ledger.event("rollback", candidate.failure.splitlines()[-1])
        self.candidate = None
        self._abandon(candidate)

    def _age(self, now: float) -> float:
        lifetime = self.settings.pm_max_lifetime or inf
        for worker in self.serving():
            if now >= worker.born + lifetime:
                self.mark_due(worker, "max_lifetime")
        return min((w.born + lifetime for w in self.serving() if w.due is None), default=inf)

    def _roll(self, newest: Generation, now: float) -> float:
        """Fill empty slots, and give the next due slot its turn."""
        draining = self.draining()
        rollout = plan_rollout(
            [_state_of(number, slot, newest) for number, slot in self.slots.items()],
            [worker.draining_since or now for worker in draining],
            self.settings.pm_max_draining or self.scaler.max_children,
            now,
        )
        for number in rollout.fill:
            # One worker at a time tries new code. The rest are sure of the old.
            is_tried = any(worker.generation is newest for worker in self.workers.values())
            self._start_successor(number, self.current if is_tried else newest)
        if rollout.replace is not None:
            self._start_successor(rollout.replace, newest)
        if rollout.hurry_oldest_drain:
            oldest = min(draining, key=lambda worker: worker.draining_since or now)
            if now + (self.site.stop_timeout or inf) < oldest.deadline:
                oldest.drain(now + self.site.stop_timeout, keep_websockets=False)
        return rollout.recheck_at

    def _start_successor(self, number: int, generation: Generation) -> None:
        if generation.can_fork:
            self.slots[number].successor = self.overseer.start(number, generation)

    def _wind_down(self, now: float, deadline: float) -> float:
        if self._is_closed:
            return now + _CLOSING_TICK
        if self.queue.depth and now < deadline and not self.current.failure:
            self._serve_latecomers(now, deadline)
        elif not self.queue.held and now >= self._stopped_at + _STARTING_GRACE:
            for worker in self.workers.values():
                if not worker.is_ready:
                    worker.kill("the pool is stopping")
        if not self.workers:
            self.queue.refresh()
            if not self.queue.held or now >= deadline or self.current.failure:
                self._close()
        return now + _CLOSING_TICK

    def _serve_latecomers(self, now: float, deadline: float) -> None:
        """Requests can be left when no worker is: in an ondemand pool, or after a crash."""
        if all(worker.is_retired for worker in self.workers.values()):
            self.current.keep_template(now)
            if self.current.can_fork and (worker := self.overseer.start(0, self.current)):
                worker.is_latecomer = True
                worker.stop(deadline)

    def _close(self) -> None:
        self._is_closed = True
        for part in (self.scaler, self.doorman, self.queue, self.health, self.scoreboard):
            part.close()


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
