"""Starting and retiring a pool's workers, and what follows from their messages and their ends."""

from __future__ import annotations

import os
import signal
from itertools import count
from math import inf
from time import monotonic
from typing import TYPE_CHECKING

from fpm.ipc.messages import Active, Due, Leaving, Message, Ready, Slow, TimedOut
from fpm.ipc.scoreboard import MASTER_ROW, ROWS_USED
from fpm.master.generation import Generation
from fpm.master.worker_process import WorkerProcess
from fpm.policy.backoff import Backoff

if TYPE_CHECKING:
    from fpm.master.pool import Pool, Slot

_MEMORY_FAULTS = (signal.SIGSEGV, signal.SIGBUS)
_PROOF_GIVEN = "it has shown that the app starts"


class Overseer:
    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._publish_rows()

    def start(self, number: int, generation: Generation) -> WorkerProcess | None:
        if not generation.can_fork:
            return None
        pool = self._pool
        index = next(index for index in count(MASTER_ROW + 1) if index not in pool.workers)
        doors = [door for door in pool.lineage.doors[generation] if not door.is_for_pages]
        doors = [door for door in doors if door.listener.socket.fileno() >= 0]
        descriptors = [
            pool.scoreboard.descriptor,
            pool.queue.feed.outlet.fileno(),
            pool.queue.returns_inlet.fileno(),
            *(door.listener.socket.fileno() for door in doors),
        ]
        if path := generation.settings.access_log:
            descriptors.append(pool.site.holdings.access_logs[path])
        try:
            worker = WorkerProcess(self, generation, number, index, pool.scoreboard.row(index))
            worker.fork([door.endpoint for door in doors], descriptors)
        except BlockingIOError:
            return None  # the template is behind, and each worker that it starts brings us back
        except OSError as error:
            self._note_failed_start(number, generation, f"cannot start a worker: {error.strerror}")
            return None
        pool.workers[index] = worker
        self._publish_rows()
        return worker

    def retire(self, worker: WorkerProcess, reason: str) -> None:
        pool = self._pool
        worker.retirement_reason = reason
        deadline = monotonic() + (pool.settings.pm_drain_timeout or inf)
        worker.drain(deadline, keep_websockets=reason != "reload")
        pool.ledger.event("drain", reason, worker.slot, worker.pid or None)

    def _publish_rows(self) -> None:
        pool = self._pool
        pool.scoreboard.row(MASTER_ROW).cells[ROWS_USED] = max(pool.workers, default=MASTER_ROW) + 1

    def _slot_of(self, worker: WorkerProcess) -> Slot | None:
        """None for a worker that has been told to go."""
        slot = self._pool.slots.get(worker.slot)
        return slot if slot is not None and worker in (slot.worker, slot.successor) else None

    def on_worker_start(self, worker: WorkerProcess) -> None:
        reason = f"generation {worker.generation.number}"
        self._pool.ledger.event("start", reason, worker.slot, worker.pid)

    def on_worker_message(self, worker: WorkerProcess, message: Message) -> None:
        pool = self._pool
        match message:
            case Ready(interface) if not worker.is_ready:
                self._on_ready(worker, interface)
            case Active():
                pool.scaler.note_activity()
            case Due(reason):
                pool.mark_due(worker, reason)
            case Leaving():
                self._on_leaving(worker)
            case Slow(began, stack):
                pool.health.note_slow(worker, began, stack, is_echo=True)
            case TimedOut(directive, stack):
                pool.health.note_timeout(worker, directive, stack)

    def _on_ready(self, worker: WorkerProcess, interface: str) -> None:
        pool, generation = self._pool, worker.generation
        worker.note_ready()
        pool.ledger.event("ready", f"generation {generation.number}", worker.slot, worker.pid)
        pool.log.info("child %d is ready in slot %d", worker.pid, worker.slot)
        pool.soon()
        if worker is pool.lineage.trial:
            self._pass_trial(worker)
        if (slot := self._slot_of(worker)) is None:
            return
        replaced, slot.worker, slot.successor = slot.worker, worker, None
        generation.failure = ""
        pool.interface = pool.health.interface = interface
        if not generation.is_proven:
            pool.lineage.prove(generation)
        pool.queue.concurrency = pool.concurrency
        pool.scaler.choose_default_size(worker, interface)
        if replaced is not None:
            slot.backoff = Backoff()
            due = replaced.due if replaced.generation is generation else None
            self._recycle(slot, replaced, due[1] if due else "reload")
        if slot.is_probe and not pool.queue.depth:
            pool.remove_slot(worker.slot, _PROOF_GIVEN)
        slot.is_probe = False

    def _pass_trial(self, worker: WorkerProcess) -> None:
        pool = self._pool
        pool.lineage.trial = None
        pool.lineage.prove(worker.generation)
        if (slot := pool.slots.get(worker.slot)) is not None:
            slot.successor = worker
        else:
            self.retire(worker, _PROOF_GIVEN)

    def _on_leaving(self, worker: WorkerProcess) -> None:
        pool = self._pool
        if (slot := self._slot_of(worker)) is not None and slot.worker is worker:
            slot.worker = None
            self._recycle(slot, worker, "timeout")
        worker.drain(monotonic() + (pool.site.stop_timeout or inf), keep_websockets=False)
        pool.soon()

    def _recycle(self, slot: Slot, worker: WorkerProcess, reason: str) -> None:
        slot.restarts += 1
        self._pool.ledger.recycles[reason] += 1
        self.retire(worker, reason)

    def on_worker_end(self, worker: WorkerProcess, wait_status: int | None) -> None:
        pool = self._pool
        tally = worker.row.tally()
        pool.ledger.departed += tally
        worker.row.clear()
        del pool.workers[worker.index]
        self._publish_rows()
        pool.soon()

        ending = _describe_ending(worker, wait_status)
        story = (
            f"child {worker.pid} {ending} after {monotonic() - worker.born:.1f}s "
            f"and {sum(tally.responses.values())} request(s)"
        )
        slot = self._slot_of(worker)
        if was_on_trial := worker is pool.lineage.trial:
            pool.lineage.trial = None
        if not worker.is_ready and (slot is not None or was_on_trial or worker.is_latecomer):
            self._on_failed_start(worker, slot, wait_status, ending)
        elif slot is not None or (worker.is_ready and wait_status and not worker.failure):
            self._on_crash(worker, slot, wait_status, ending, story)
        else:
            reason = worker.retirement_reason or "stop"
            say = pool.log.warning if worker.is_ready and worker.failure else pool.log.notice
            say("%s (%s)", story, reason)
            pool.ledger.event("exit", worker.failure or reason, worker.slot, worker.pid or None)

    def _on_failed_start(
        self, worker: WorkerProcess, slot: Slot | None, wait_status: int | None, ending: str
    ) -> None:
        if slot is not None:
            slot.successor = None
        has_explained = worker.failure and wait_status is not None and os.WIFEXITED(wait_status)
        text = worker.failure if has_explained else f"a worker {ending} before it was ready"
        self._pool.ledger.event("exit", text.splitlines()[-1], worker.slot, worker.pid or None)
        self._note_failed_start(worker.slot, worker.generation, text)

    def _note_failed_start(self, number: int, generation: Generation, text: str) -> None:
        pool = self._pool
        generation.fail(text)
        if generation is pool.current and (slot := pool.slots.get(number)) is not None:
            self._back_off(
                number, slot, slot.backoff.after_failed_start(pool.settings, monotonic())
            )

    def _on_crash(
        self,
        worker: WorkerProcess,
        slot: Slot | None,
        wait_status: int | None,
        ending: str,
        story: str,
    ) -> None:
        pool, now = self._pool, monotonic()
        pool.ledger.crashes += 1
        pool.log.warning("%s", story)
        pool.ledger.event("crash", ending, worker.slot, worker.pid)
        if slot is not None:
            slot.worker = None
            slot.restarts += 1
            backoff = slot.backoff.after_crash(now - worker.born, pool.settings, now)
            self._back_off(worker.slot, slot, backoff)
        if _signal_of(wait_status) in _MEMORY_FAULTS:
            pool.site.on_memory_fault()

    def _back_off(self, number: int, slot: Slot, backoff: Backoff) -> None:
        slot.backoff = backoff
        if backoff.delay:
            self._pool.log.info("slot %d starts again in %gs", number, backoff.delay)
            self._pool.ledger.event("backoff", f"{backoff.delay:g}s", number)


def _signal_of(wait_status: int | None) -> int:
    return os.WTERMSIG(wait_status) if wait_status and os.WIFSIGNALED(wait_status) else 0


def _describe_ending(worker: WorkerProcess, wait_status: int | None) -> str:
    is_killed = wait_status is None or _signal_of(wait_status) == signal.SIGKILL
    if is_killed and worker.failure:
        return f"was killed ({worker.failure})"
    if wait_status is None:
        return "ended, with no exit status to be had,"
    return worker.describe_exit(wait_status)
