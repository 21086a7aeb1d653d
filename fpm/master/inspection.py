"""`fpm check`: importing each pool's app as a template would, with no socket and no worker."""

import asyncio
from time import monotonic

from fpm.config.settings import Config, PoolSettings
from fpm.master.child import Reaper
from fpm.master.generation import Generation


async def import_apps(config: Config) -> bool:
    """Say whether all of them load. The error log has the reasons."""
    reaper = Reaper()
    timeout = config.settings.process_control_timeout
    return all([await _import_app(pool, timeout, reaper) for pool in config.pools])


async def _import_app(settings: PoolSettings, stop_timeout: float, reaper: Reaper) -> bool:
    changed = asyncio.Event()
    generation = Generation(1, settings, stop_timeout, reaper, changed.set)
    generation.preparation = "import"
    generation.keep_template(monotonic())
    while generation.template is not None:
        if generation.can_fork:
            generation.dismiss()
        changed.clear()
        await changed.wait()
    return not generation.failure
