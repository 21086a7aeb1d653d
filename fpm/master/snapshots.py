"""Reading a pool's state and scoreboard into a snapshot."""

from __future__ import annotations

from copy import deepcopy
from time import monotonic
from typing import TYPE_CHECKING

from fpm.ipc.scoreboard import CONNECTIONS, INFLIGHT, SERVED
from fpm.ipc.snapshot import PoolSnapshot, PoolState, WorkerSnapshot

if TYPE_CHECKING:
    from fpm.master.pool import Pool
    from fpm.master.worker_process import WorkerProcess


def snapshot_of(pool: Pool) -> PoolSnapshot:
    settings, ledger = pool.settings, pool.ledger
    pool.queue.catch_up()
    known = sorted((w for w in pool.workers.values() if w.pid), key=lambda w: (w.slot, w.born))
    workers = [_describe(worker, pool) for worker in known]
    ledger.note_busy(sum(worker.state == "busy" for worker in workers))
    ledger.note_depth(pool.queue.depth)
    tally = pool.tally()
    return PoolSnapshot(
        name=settings.name,
        app=settings.app,
        interface=pool.interface,
        process_manager=settings.pm,
        listen=[str(door.listener.bound) for door in pool.doorman.doors if not door.is_for_pages],
        state=_state_of(pool),
        generation=pool.current.number,
        started_at=ledger.started_at,
        max_children=pool.scaler.max_children,
        concurrency=pool.concurrency,
        workers=workers,
        responses=tally.responses,
        latency=tally.latency,
        queue_wait=deepcopy(ledger.queue_wait),
        queue_depth=pool.queue.depth,
        queue_depth_peak=ledger.depth_peak,
        queue_capacity=settings.queue_capacity,
        queue_waits_total=sum(ledger.queue_wait.counts),
        queue_rejected_total=ledger.rejected,
        queue_timeouts_total=ledger.queue_timeouts,
        recycles=dict(ledger.recycles),
        crashes_total=ledger.crashes,
        request_timeouts_total=ledger.request_timeouts,
        slow_requests_total=ledger.slow_requests,
        busy_peak=ledger.busy_peak,
        max_children_reached_total=ledger.ceiling_reached,
    )


def _state_of(pool: Pool) -> PoolState:
    if pool.stop_deadline is not None:
        return "stopping"
    if pool.is_failing:
        return "failing"
    if not pool.has_started:
        return "starting"
    return "reloading" if pool.candidate or pool.outdated() else "serving"


def _describe(worker: WorkerProcess, pool: Pool) -> WorkerSnapshot:
    row = worker.row
    inflight = int(row.read(INFLIGHT))
    request = row.request(monotonic())
    slot = pool.slots.get(worker.slot)
    return WorkerSnapshot(
        slot=worker.slot,
        pid=worker.pid,
        generation=worker.generation.number,
        state="busy" if inflight else "idle" if worker.is_ready else "starting",
        draining=worker.draining_since is not None,
        started_at=worker.started_at,
        served_requests=int(row.read(SERVED)),
        inflight_requests=inflight,
        connections=int(row.read(CONNECTIONS)),
        restart_count=slot.restarts if slot else 0,
        request=request[1] if request else None,
    )
