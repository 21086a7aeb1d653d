"""The template: it imports the app once, and from then on only forks workers."""

import contextlib
import gc
import mmap
import os
import select
import signal
import sys
from collections.abc import Callable, Iterable
from math import inf
from time import monotonic

from setproctitle import setproctitle

from fpm.gateway.loading import LoadError
from fpm.ipc.channel import Channel
from fpm.ipc.messages import Exited, Fork, Kill, Load, Loaded, Unshareable
from fpm.ipc.scoreboard import ROWS
from fpm.system.descriptors import close_all
from fpm.system.processes import die_with_parent, keep_some_free_memory, set_dumpable
from fpm.wire.protocols import Protocols
from fpm.worker import fork_safety, life
from fpm.worker.application import Application, check_hooks, prepare_imports, run_hook
from fpm.worker.exiting import discard_output, exit_process, find_open_files, flush_files

_KILL_GRACE = 3.0  # beyond the workers' own deadline, once the master has gone


class Template:
    def __init__(self, channel: Channel, order: Load) -> None:
        self._channel = channel
        self._order = order
        self._settings = order.settings
        self._app: Application | None = None
        self._protocols = Protocols(order.settings)  # here, so that the workers share its pages
        self._workers: dict[int, int] = {}  # pid -> row
        self._errands: set[int] = set()  # the pids of children that run a hook
        self._is_serving = mmap.mmap(-1, ROWS)  # by row, and shared with the workers

    def prepare(self) -> Unshareable | None:
        settings, preparation = self._settings, self._order.preparation
        prepare_imports(settings)
        if preparation == "nothing":
            return None
        is_checked = settings.preload == "auto"
        if is_checked and not os.path.isdir("/proc/self/fd"):
            return Unshareable("what cannot be seen without /proc", "import")
        own = fork_safety.open_descriptors() if is_checked else set()
        with fork_safety.noting_unseeded_generators():
            self._app = Application.load(settings)
            check_hooks(settings)
            if is_checked and (finding := fork_safety.find_unshareable(own)):
                return Unshareable(finding, "import")
            if preparation == "warm up" and settings.warmup:
                self._app.warm_up(settings, self._channel.log)
                if is_checked and (finding := fork_safety.find_unshareable(own)):
                    return Unshareable(finding, "warm up")
        return None

    def serve(self) -> None:
        """Fork on order, until the master has closed the channel and the last worker has gone."""
        self._take_signals()
        poller = select.poll()
        poller.register(self._channel.socket, select.POLLIN)
        poller.register(self._alarm[0], select.POLLIN)
        has_master = True
        kill_at = inf
        while has_master or self._workers or self._errands:
            timeout = None if kill_at == inf else max(kill_at - monotonic(), 0) * 1000
            for descriptor, _ in poller.poll(timeout):
                if descriptor == self._alarm[0]:
                    os.read(descriptor, 4096)
                    self._reap()
                elif not self._obey():
                    has_master = False
                    poller.unregister(self._channel.socket)
                    if self._workers:  # the master dismisses only a template that has none
                        discard_output()
                    # Those that are starting would hold the listeners, and not notice.
                    _kill(pid for pid, row in self._workers.items() if not self._is_serving[row])
                    kill_at = monotonic() + (self._order.stop_timeout or inf) + _KILL_GRACE
            if monotonic() >= kill_at:
                kill_at = inf
                _kill([*self._workers, *self._errands])
        self._return_signals()

    def _take_signals(self) -> None:
        """CHLD wakes the loop. TERM must not end it, since an init system may send it to all."""
        self._alarm = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._apps_wakeup = signal.set_wakeup_fd(self._alarm[1], warn_on_full_buffer=False)
        self._apps_handlers = {
            number: signal.signal(number, lambda *_: None)
            for number in (signal.SIGCHLD, signal.SIGTERM)
        }

    def _return_signals(self) -> None:
        for number, handler in self._apps_handlers.items():
            signal.signal(number, handler or signal.SIG_DFL)
        signal.set_wakeup_fd(self._apps_wakeup)
        close_all(self._alarm)

    def _obey(self) -> bool:
        delivery = self._channel.receive()
        if delivery is None:
            return False
        match delivery.message:
            case Fork(row):
                self._start_worker(row, delivery.descriptors)
            case Kill(row):
                _kill(pid for pid, its_row in self._workers.items() if its_row == row)
            case Exited(pid):
                self._after_exit(pid)
        close_all(delivery.descriptors)
        return True

    def _start_worker(self, row: int, descriptors: list[int]) -> None:
        def note_serving() -> None:
            self._is_serving[row] = True

        def live() -> None:
            self._channel.close()
            life.live(self._order, self._app, self._protocols, row, descriptors, note_serving)

        self._is_serving[row] = False
        if pid := self._fork(live):
            self._workers[pid] = row

    def _fork(self, task: Callable[[], None]) -> int | None:
        flush_files()  # or each child would write what is buffered again
        try:
            pid = os.fork()
        except OSError as error:
            self._channel.log("error", f"cannot fork: {error.strerror}")
            return None
        if pid == 0:
            try:
                self._return_signals()
                task()
            finally:
                os._exit(1)  # never back into the template's loop, or its exit handlers
        return pid

    def _reap(self) -> None:
        # By pid, since the app may wait for children of its own.
        for pid in [*self._workers, *self._errands]:
            try:
                has_ended, status = os.waitpid(pid, os.WNOHANG)
            except ChildProcessError:  # a hook or a thread of the app has waited for it
                has_ended, status = pid, 0
            if has_ended and self._workers.pop(pid, None) is not None:
                self._channel.tell(Exited(pid, status))
                self._after_exit(pid)
            elif has_ended:
                self._errands.remove(pid)

    def _after_exit(self, pid: int) -> None:
        def call_hook() -> None:
            try:
                run_hook("hook.child_exit", self._settings.hook_child_exit, pid)
            except LoadError as error:
                self._channel.log("error", str(error))

        def call_hook_and_exit() -> None:
            call_hook()
            exit_process(0)

        if self._app is not None:
            call_hook()
        # Importing the hook here could bring in the app, which later workers would then share.
        elif self._settings.hook_child_exit and (errand := self._fork(call_hook_and_exit)):
            self._errands.add(errand)


def _kill(pids: Iterable[int]) -> None:
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


def _freeze() -> None:
    """Keep workers from writing to the template's objects, which would unshare their pages."""
    gc.collect()
    find_open_files()
    gc.freeze()  # the collector writes to every object that it visits
    # Each eviction from the cache of attribute lookups writes to the name that it drops.
    if sys.version_info >= (3, 13):
        sys._clear_internal_caches()
    else:
        sys._clear_type_cache()


def main(descriptor: int) -> None:
    # While it imports, nothing here would notice that the master has been killed.
    die_with_parent(True)
    channel = Channel.adopt(descriptor)
    delivery = channel.receive()
    if delivery is None or not isinstance(order := delivery.message, Load):
        return
    setproctitle(f"fpm: template {order.settings.name}")
    set_dumpable(order.is_dumpable)
    keep_some_free_memory()
    os.environ["FPM_POOL"] = order.settings.name
    sys.argv[:] = ["fpm"]
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    template = Template(channel, order)
    try:
        unshareable = template.prepare()
    except LoadError as error:
        channel.fail(str(error))
        exit_process(1)
    if unshareable is not None:
        channel.tell(unshareable)
        exit_process(0)
    _freeze()
    die_with_parent(False)
    channel.tell(Loaded())
    template.serve()
    exit_process(0)
