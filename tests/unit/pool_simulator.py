"""A seeded queueing simulation of one pool, which calls the scaling policy as the master does.

A request computes on a shared CPU and then waits for a database. Both serve in arrival order.
"""

import random
from collections import deque
from dataclasses import dataclass
from heapq import heappop, heappush
from itertools import count, pairwise

from fpm.ipc.snapshot import Histogram
from fpm.policy.scaling import Demand, Memo, Pressure, scale

FORK_SECONDS = 0.02  # the template forks one worker at a time
WORKER_MEMORY = 50 << 20


def steps(*pairs):
    """A function of time from (since, value) pairs."""
    return lambda now: next(value for since, value in reversed(pairs) if now >= since)


class Resource:
    def __init__(self, simulation, capacity):
        self.simulation, self.capacity = simulation, capacity
        self.users, self.queue = 0, deque()
        self._seconds, self._counted_at = 0.0, 0.0

    def seconds_used(self):
        now = self.simulation.now
        self._seconds += self.users * (now - self._counted_at)
        self._counted_at = now
        return self._seconds

    def use(self, seconds, then):
        self.queue.append((seconds, then))
        self._admit()

    def _admit(self):
        self.seconds_used()
        while self.queue and self.users < self.capacity(self.simulation.now):
            seconds, then = self.queue.popleft()
            self.users += 1
            self.simulation.after(seconds, self._release, then)

    def _release(self, then):
        self.seconds_used()
        self.users -= 1
        self._admit()
        then()


@dataclass
class Decision:
    at: float
    size: int
    change: int
    reason: str


class Simulation:
    """`rate`, `io_seconds` and `db_capacity` are numbers or functions of time.

    With no seed, arrivals are evenly spaced and all requests alike, as in the benchmark.
    """

    def __init__(
        self,
        settings,
        rate,
        io_seconds=0.05,
        cpu_seconds=0.0,
        cpus=2,
        db_capacity=10**6,
        memory=1 << 40,
        seed=1,
    ):
        self.rate, self.io_seconds, db_capacity = (
            value if callable(value) else steps((0, value))
            for value in (rate, io_seconds, db_capacity)
        )
        self.settings, self.cpu_seconds, self.cpus, self.memory = (
            settings,
            cpu_seconds,
            cpus,
            memory,
        )
        draw = random.Random(seed).expovariate
        self.vary = (lambda mean: mean) if seed is None else (lambda mean: mean * draw(1))
        self.cpu, self.database = Resource(self, lambda now: cpus), Resource(self, db_capacity)
        self.now, self.events, self.serial = 0.0, [], count()
        self.slots, self.starting, self.draining, self.idle = set(), set(), set(), {}
        self.queue, self.forks_done_at = deque(), 0.0
        self.queue_wait, self.latency, self.refused = Histogram(), Histogram(), 0
        self.memo, self.asked_at, self.ask_at = Memo(), 0.0, None
        self.decisions, self.waits, self.finished = [], [], []
        self._ask()
        self.after(0, self._arrive)

    def run(self, until):
        while self.events and self.events[0][0] <= until:
            self.now, _, action, arguments = heappop(self.events)
            action(*arguments)
        return self

    def after(self, seconds, action, *arguments):
        heappush(self.events, (self.now + seconds, next(self.serial), action, arguments))

    def sizes(self, start=0, end=float("inf")):
        """Every size that the pool had in the period."""
        before = [d.size for d in self.decisions if d.at <= start][-1:]
        return before + [d.size for d in self.decisions if start < d.at <= end]

    def reversals(self, start=0):
        """How often the pool turned from growing to shrinking, or back."""
        growing = [d.change > 0 for d in self.decisions if d.change and d.at >= start]
        return sum(a != b for a, b in pairwise(growing))

    def late_share(self, start, end=float("inf")):
        waits = [wait for at, wait in self.waits if start <= at < end]
        return sum(wait > self.settings.pm_target_wait for wait in waits) / len(waits)

    def throughput(self, start, end):
        return sum(start <= at < end for at in self.finished) / (end - start)

    def logged(self, words):
        return sum(words in d.reason for d in self.decisions)

    def _arrive(self):
        if not (rate := self.rate(self.now)):
            self.after(0.1, self._arrive)
            return
        self.after(self.vary(1 / rate), self._arrive)
        if self.idle:
            self._serve(self.idle.popitem()[0], 0.0)
        elif len(self.queue) < self.settings.queue_capacity:
            self.queue.append(self.now)
        else:
            self.refused += 1
        self._ask_by(self.asked_at + (0.005 if self.queue else 0.1))

    def _serve(self, slot, wait):
        started = self.now
        self.waits.append((started, wait))

        def query():
            seconds = self.vary(self.io_seconds(self.now))
            self.database.use(seconds, finish)

        def finish():
            self.latency.observe(self.now - started)
            self.finished.append(self.now)
            self._free(slot)

        if self.cpu_seconds:
            self.cpu.use(self.vary(self.cpu_seconds), query)
        else:
            query()

    def _free(self, slot):
        if slot not in self.slots:
            self.draining.discard(slot)
        elif self.queue:
            wait = self.now - self.queue.popleft()
            self.queue_wait.observe(wait)
            self._serve(slot, wait)
        else:
            self.idle[slot] = self.now
        self._ask_by(self.asked_at + 0.1)

    def _ready(self, slot):
        self.starting.discard(slot)
        self._free(slot)
        self._ask()

    def _ask_by(self, at):
        if self.ask_at is None or at < self.ask_at:
            self.ask_at = at
            self.after(max(at - self.now, 0) + 1e-6, self._ask_if_due, at)

    def _ask_if_due(self, at):
        if at == self.ask_at:
            self._ask()

    def _ask(self):
        self.asked_at, self.ask_at = self.now, None
        scaling = scale(self.demand(), self.settings, self.memo, self.now)
        self.memo = scaling.memo
        for _ in range(scaling.grow):
            slot = next(self.serial)
            self.slots.add(slot)
            self.starting.add(slot)
            self.forks_done_at = max(self.forks_done_at, self.now) + FORK_SECONDS
            self.after(self.forks_done_at - self.now, self._ready, slot)
        for slot in scaling.retire:
            self.slots.remove(slot)
            self.starting.discard(slot)
            if self.idle.pop(slot, None) is None:
                self.draining.add(slot)
        change = scaling.grow - len(scaling.retire)
        if change or scaling.reason:
            self.decisions.append(Decision(self.now, len(self.slots), change, scaling.reason))
        if scaling.recheck_at is not None:
            assert scaling.recheck_at > self.now, "the master would spin"
            self._ask_by(scaling.recheck_at)

    def demand(self):
        size = len(self.slots)
        pressure = Pressure(
            queue_wait=Histogram(list(self.queue_wait.counts), self.queue_wait.seconds),
            latency=Histogram(list(self.latency.counts), self.latency.seconds),
            refused=self.refused,
            cpu_seconds=self.cpu.seconds_used(),
            oldest_wait=self.now - self.queue[0] if self.queue else 0.0,
            cpus=self.cpus,
            available_memory=self.memory - size * WORKER_MEMORY,
            worker_memory=WORKER_MEMORY,
            workers_cpu_seconds=self.cpu.seconds_used(),
        )
        return Demand(
            size=size,
            starting=len(self.starting),
            idle=self.idle,
            draining=len(self.draining),
            waiting=len(self.queue),
            concurrency=1,
            inflight=size - len(self.starting) - len(self.idle),
            floor=self.settings.pm_max_children if self.settings.pm == "static" else 0,
            ceiling=self.settings.pm_max_children,
            pressure=pressure,
            slots=self.slots,
        )
