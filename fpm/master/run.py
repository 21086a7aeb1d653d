"""The master's life: from binding its sockets, through its signals, to its exit."""

import asyncio
import contextlib
import os
import signal
from collections.abc import Callable
from typing import Any

from setproctitle import setproctitle

from fpm import __version__
from fpm.config.errors import ConfigError
from fpm.config.settings import Config, GlobalSettings
from fpm.master import service_manager
from fpm.master.file_watch import reloading_on_changes
from fpm.master.holdings import Holdings
from fpm.master.invocation import Invocation
from fpm.master.logs.error_log import close_error_log, log
from fpm.master.master import Master
from fpm.master.sockets import Door
from fpm.system import systemd
from fpm.system.daemon import daemonize
from fpm.system.privileges import Confinement, PrivilegeError, find_identity
from fpm.system.processes import become_subreaper, raise_descriptor_limit

_SIGNALS = (
    *(signal.SIGTERM, signal.SIGQUIT, signal.SIGINT),
    *(signal.SIGHUP, signal.SIGUSR2, signal.SIGUSR1, signal.SIGTTIN, signal.SIGTTOU),
)
_early_signals: list[int] = []  # those that came before the loop could act on them


class StartError(Exception):
    """No pool's app started. The text is what the terminal has not yet been told."""


def serve(invocation: Invocation) -> None:
    """Run until stopped. Raises ConfigError or StartError."""
    for number in _SIGNALS:
        signal.signal(number, lambda number, _: _early_signals.append(number))
    config = invocation.load()
    _set_own_limits(config.settings)
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(close_error_log)
        holdings = cleanup.enter_context(contextlib.closing(Holdings()))
        doors = [holdings.open_for_pool(pool) for pool in config.pools]
        holdings.open_for_master(config.settings)
        report = daemonize() if config.settings.daemonize else lambda exit_code: None
        holdings.write_pid_file(config.settings.pid)
        setproctitle("fpm: master process")
        become_subreaper()
        asyncio.run(_run(invocation, config, holdings, doors, lambda: report(0)))


def _set_own_limits(settings: GlobalSettings) -> None:
    raise_descriptor_limit()
    limits = (settings.process_priority, settings.rlimit_files, settings.rlimit_core)
    try:
        Confinement(find_identity("", ""), "", *limits).enter()
    except PrivilegeError as error:
        raise ConfigError(f"[global] {error}") from None


async def _run(
    invocation: Invocation,
    config: Config,
    holdings: Holdings,
    doors: list[list[Door]],
    on_ready: Callable[[], None],
) -> None:
    asyncio.get_running_loop().set_exception_handler(_log_own_fault)
    master = Master(invocation, config, holdings)
    _handle_signals(master)
    master.admin.start()
    master.serve_admin()
    _announce(config, holdings)
    master.start_pools(doors)
    with (
        contextlib.closing(master.admin),
        service_manager.reporting(master),
        reloading_on_changes(master) if invocation.watch_files else contextlib.nullcontext(),
    ):
        failure = await _await_start(master)
        if failure:
            master.stop(delay=0)
        elif not master.is_stopping:
            log.notice("ready to handle connections")
            systemd.notify(ready=1, mainpid=os.getpid())
            on_ready()
        await master.until(lambda: master.has_ended)
        await asyncio.sleep(0.01 if master.reloads else 0)  # for a reload's client to be told
    # The loop restores the default actions as it closes, and the sockets are yet to be removed.
    signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
    log.notice("stopped")
    if failure:
        raise StartError(failure if config.settings.error_log else "")


async def _await_start(master: Master) -> str:
    """Wait until each pool serves or has failed. If none serves, return why."""
    pools = master.pools.values()
    await master.until(lambda: all(pool.has_started or pool.is_failing for pool in pools))
    if master.invocation.watch_files or not all(pool.is_failing for pool in pools):
        return ""
    return "\n".join(f"[pool {pool.settings.name}] {pool.current.failure}" for pool in pools)


def _announce(config: Config, holdings: Holdings) -> None:
    log.notice("fpm %s is running, pid %d", __version__, os.getpid())
    for notice in config.notices:
        log.notice("%s", notice)
    if holdings.admin_listener is not None:
        log.notice("the admin API is on %s", holdings.admin_listener.describe())


def _handle_signals(master: Master) -> None:
    def on_interrupt() -> None:
        if master.is_stopping:
            master.kill()
        else:
            master.stop(delay=0)

    actions: dict[int, Callable[[], object]] = {
        signal.SIGTERM: master.stop,
        signal.SIGQUIT: master.stop,
        signal.SIGINT: on_interrupt,
        signal.SIGHUP: lambda: master.reload(None),
        signal.SIGUSR2: lambda: master.reload(None),
        signal.SIGUSR1: master.reopen_logs,
        signal.SIGTTIN: lambda: master.scale_by(+1),
        signal.SIGTTOU: lambda: master.scale_by(-1),
    }
    for number, action in actions.items():
        asyncio.get_running_loop().add_signal_handler(number, action)
    while _early_signals:
        signal.raise_signal(_early_signals.pop(0))


def _log_own_fault(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    log.error("a fault in the master: %s", context["message"], exc_info=context.get("exception"))
