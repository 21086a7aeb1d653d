"""A pool's generations: the one in use, the one on trial, and the doors that each has."""

from __future__ import annotations

import os
import sys
from dataclasses import replace
from itertools import count
from time import monotonic
from typing import TYPE_CHECKING

from fpm.config.settings import PoolSettings
from fpm.master.generation import Generation
from fpm.master.sockets import Door, access_of
from fpm.master.worker_process import STARTING_GRACE, WorkerProcess
from fpm.system.listeners import Listener, ListenError

if TYPE_CHECKING:
    from fpm.master.pool import Pool


class Lineage:
    def __init__(self, pool: Pool, settings: PoolSettings, doors: list[Door]) -> None:
        self._pool = pool
        self._numbers = count(1)
        self._release_pythons = {settings.chdir: _own_python_within(settings.chdir)}
        self.doors: dict[Generation, list[Door]] = {}  # has each generation that is not over
        self.current = self._new_generation(settings, doors)
        self.candidate: Generation | None = None  # of a reload, until one of its workers is ready
        # That worker holds no slot while it starts, so the old code can fill any that falls empty.
        self.trial: WorkerProcess | None = None
        self.rollback_reason = ""

    def live(self) -> list[Generation]:
        return [self.current, self.candidate] if self.candidate else [self.current]

    def listeners(self) -> set[Listener]:
        return {door.listener for generation in self.live() for door in self.doors[generation]}

    def propose(self, settings: PoolSettings, doors: list[Door]) -> Generation:
        """Begin a generation, in place of any that is still on trial."""
        generation = self._new_generation(settings, doors)
        self._replace_candidate(generation)
        return generation

    def drop_candidate(self) -> None:
        self._replace_candidate(None)

    def roll_back_if_failed(self) -> None:
        if self.candidate is not None and self.candidate.failure:
            self.rollback_reason = self.candidate.failure
            self._pool.log.error("the reload failed, and generation %d stays", self.current.number)
            self._pool.ledger.event("rollback", self.rollback_reason.splitlines()[-1])
            self.drop_candidate()

    def prove(self, generation: Generation) -> None:
        """A worker of it is ready, so its code and settings are the pool's from now on."""
        pool = self._pool
        generation.is_proven = True
        if generation is self.candidate:
            replaced, self.current, self.candidate = self.current, generation, None
            pool.scaler.forget_size_if_changed(generation.settings)
            self._abandon(replaced)
            for worker in pool.workers.values():
                if worker.is_retired:  # its WebSockets would keep the old code running
                    worker.drain(worker.deadline, keep_websockets=False)
        pool.adopt(generation.settings)
        self.open_doors(self.doors[generation])

    def open_doors(self, doors: list[Door]) -> None:
        """Serve at these doors and no others."""
        pool = self._pool
        earlier = pool.doorman.doors
        for door in doors:
            try:
                door.listener.configure(pool.settings.listen_backlog, access_of(pool.settings))
            except ListenError as error:
                pool.log.error("%s", error)
            if door not in earlier:
                pool.log.notice("%s", door.describe())
        pool.doorman.watch(doors)
        self._shut_unwanted(earlier)

    def give_up_on(self, worker: WorkerProcess) -> None:
        """For a worker that is still starting, from a generation that is on its way out."""
        reason = f"generation {worker.generation.number} is not used"
        self._pool.overseer.retire(worker, reason)
        worker.kill_at(monotonic() + STARTING_GRACE, reason)

    def dismiss_unused(self, keep_live: bool) -> None:
        used = {worker.generation for worker in self._pool.workers.values()}
        for generation in self.doors.keys() - used - set(self.live() if keep_live else ()):
            generation.dismiss()
            if generation.template is None:
                del self.doors[generation]

    def _new_generation(self, settings: PoolSettings, doors: list[Door]) -> Generation:
        site = self._pool.site
        python = self._release_pythons.get(settings.chdir)
        if python and not settings.python and not settings.chroot and os.path.exists(python):
            settings = replace(settings, python=python)
        generation = Generation(
            next(self._numbers), settings, site.stop_timeout, site.reaper, self._pool.soon
        )
        self.doors[generation] = doors
        return generation

    def _replace_candidate(self, generation: Generation | None) -> None:
        dropped, self.candidate = self.candidate, generation
        if self.trial is not None:
            self.give_up_on(self.trial)
            self.trial = None
        if dropped is not None:
            self._abandon(dropped)

    def _abandon(self, generation: Generation) -> None:
        for slot in self._pool.slots.values():
            if slot.successor is not None and slot.successor.generation is generation:
                self.give_up_on(slot.successor)
                slot.successor = None
        if not generation.is_proven:
            self._shut_unwanted(self.doors[generation])

    def _shut_unwanted(self, doors: list[Door]) -> None:
        pool = self._pool
        for door in doors:
            if not pool.site.is_wanted(door.listener) and door not in pool.doorman.doors:
                pool.doorman.shut(door)
        pool.site.release_unused()


def _own_python_within(folder: str) -> str | None:
    """The master's interpreter by way of `folder`, if its virtualenv is part of that release.

    A script's first line names the release itself, and would pair new code with old packages.
    """
    home, name = os.path.split(sys.executable)
    inner = os.path.relpath(os.path.realpath(home), os.path.realpath(folder))
    return None if inner.startswith("../") else os.path.join(folder, inner, name)
