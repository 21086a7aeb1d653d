"""One reload: reading the settings again, giving them to the pools, and following the outcome."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator
from dataclasses import replace
from typing import TYPE_CHECKING

from fpm.config.errors import ConfigError
from fpm.config.settings import Config, PoolSettings
from fpm.master.controls import ControlError
from fpm.master.logs.error_log import log
from fpm.master.pool import Pool
from fpm.master.sockets import Door
from fpm.system import systemd

if TYPE_CHECKING:
    from fpm.master.master import Master


class Reload:
    """It begins at once, and goes on whether or not anyone follows its progress."""

    def __init__(self, master: Master, only: str | None) -> None:
        self._master = master
        self._only = only
        self._lines: asyncio.Queue[str | None] = asyncio.Queue()
        self._errors: list[str] = []
        try:
            targets = self._begin()
        except ConfigError as error:
            log.error("the reload failed, and the old settings stay: %s", error)
            master.holdings.events.record("rollback", only, reason=str(error))
            self._errors.append(str(error))
            self._lines.put_nowait(None)
            # With Type=notify-reload, `systemctl reload` waits for both.
            is_up = all(pool.has_started or pool.is_failing for pool in master.pools.values())
            if is_up and not master.is_stopping:
                _announce_reloading()
                self._announce_if_last()
        else:
            master.reloads.add(self)
            _announce_reloading()
            self._task = asyncio.create_task(self._follow_all(targets))
        finally:
            master.reserved = []
            master.release_unused()

    async def progress(self) -> AsyncIterator[str]:
        while (line := await self._lines.get()) is not None:
            yield line
        if self._errors:
            raise ControlError("\n".join(self._errors))

    def _begin(self) -> dict[Pool, int]:
        """Return the generation that each pool is to reach."""
        master = self._master
        if master.is_stopping:
            raise ConfigError("the master is stopping")
        log.notice("reloading")
        config = master.invocation.load()
        wanted = [pool for pool in config.pools if self._only in (None, pool.name)]
        if not wanted:
            raise ConfigError(f"the settings have no pool {self._only!r}")
        for settings in wanted:
            master.reserved.append(master.holdings.open_for_pool(settings))
        self._accept(config, wanted)
        names = {pool.name for pool in config.pools}
        unnamed = [pool for name, pool in master.pools.items() if name not in names]
        pairs = zip(wanted, master.reserved, strict=True)
        return dict(self._hand_over(settings, doors, unnamed) for settings, doors in pairs)

    def _accept(self, config: Config, wanted: list[PoolSettings]) -> None:
        master = self._master
        for notice in config.notices:
            if notice not in master.config.notices:
                log.notice("%s", notice)
        if self._only is None:
            with contextlib.ExitStack() as on_error:
                master.holdings.write_pid_file(config.settings.pid)
                on_error.callback(master.holdings.write_pid_file, master.settings.pid)
                master.holdings.open_for_master(config.settings)
                on_error.pop_all()
            master.config = config
            master.latest_full_reload = self
            master.serve_admin()
        else:
            others = [pool for pool in master.config.pools if pool.name != self._only]
            master.config = replace(master.config, pools=(*others, *wanted))

    def _hand_over(
        self, settings: PoolSettings, doors: list[Door], unnamed: list[Pool]
    ) -> tuple[Pool, int]:
        master = self._master
        if pool := master.pools.get(settings.name) or _take_forerunner(doors, unnamed):
            return pool, pool.reload(settings, doors).number
        pool = master.pools[settings.name] = Pool(master, settings, doors)
        pool.is_provisional = True
        return pool, pool.current.number

    async def _follow_all(self, targets: dict[Pool, int]) -> None:
        master = self._master
        await asyncio.gather(*(self._follow(pool, number) for pool, number in targets.items()))
        master.reloads.discard(self)
        # Only now, since one that failed may have been meant to take a removed pool's place.
        full = master.latest_full_reload
        if not master.reloads and full is not None and not full._errors:
            for name in master.pools.keys() - {pool.name for pool in master.config.pools}:
                self._lines.put_nowait(f"{name}: removed")
                master.remove_pool(name)
        if not self._errors:
            log.notice("reloaded")
        self._announce_if_last()
        self._lines.put_nowait(None)

    def _announce_if_last(self) -> None:
        if not self._master.reloads and not self._master.is_stopping:
            systemd.notify(ready=1)

    async def _follow(self, pool: Pool, number: int) -> None:
        """A later reload may take this one's place. Then its outcome counts for both."""
        name = (pool.candidate or pool.current).settings.name
        said = ""
        while not (error := self._failure_of(pool, number)):
            step, is_done = _progress_of(pool)
            if step != said:
                self._lines.put_nowait(f"{name}: {(said := step)}")
            if is_done:
                pool.is_provisional = False
                return
            await self._master.next_change()
        self._errors.append(f"{name}: {error}")
        if pool.is_provisional and pool.candidate is None and pool.stop_deadline is None:
            self._master.remove_pool(pool.settings.name)

    @staticmethod
    def _failure_of(pool: Pool, number: int) -> str:
        if pool.stop_deadline is not None:
            return "the pool is stopping"
        if pool.candidate is not None:
            return ""
        if pool.current.number < number:
            return f"{pool.lineage.rollback_reason}\ngeneration {pool.current.number} stays"
        if pool.current.failure and (old := len(pool.outdated())):
            return (
                f"{pool.current.failure}\n{old} worker(s) keep the old code while fpm tries again"
            )
        return pool.current.failure if pool.is_failing else ""


def _announce_reloading() -> None:
    systemd.notify(reloading=1, monotonic_usec=time.monotonic_ns() // 1000)


def _take_forerunner(doors: list[Door], unnamed: list[Pool]) -> Pool | None:
    """A new name on a socket whose pool is gone is a rename, and keeps the connections."""
    for pool in unnamed:
        if any(door.listener in pool.listeners() for door in doors):
            unnamed.remove(pool)
            return pool
    return None


def _progress_of(pool: Pool) -> tuple[str, bool]:
    if (new := pool.candidate or pool.current) is pool.candidate or not new.is_proven:
        return f"{'starting' if new.can_fork else 'loading'} generation {new.number}", False
    serving, old = len(pool.serving()), len(pool.outdated())
    step = f"{serving - old} of {len(pool.slots)} worker(s) on generation {new.number}"
    return step, not old and pool.has_started
