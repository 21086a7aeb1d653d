"""The template: it imports the app once, and from then on only forks workers."""

import contextlib
import gc
import os
import select
import signal
import sys
from math import inf
from time import monotonic

from setproctitle import setproctitle

from fpm.gateway.loading import LoadError
from fpm.ipc.channel import Channel
from fpm.ipc.messages import Exited, Fork, Kill, Load, Loaded, Unshareable
from fpm.system.descriptors import close_all
from fpm.system.processes import die_with_parent, set_dumpable
from fpm.worker import fork_safety, life
from fpm.worker.application import Application, check_hooks, extend_import_path, run_hook

_KILL_GRACE = 3.0  # beyond the workers' own deadline, once the master has gone


class Template:
    def __init__(self, channel: Channel, order: Load) -> None:
        self._channel = channel
        self._order = order
        self._settings = order.settings
        self._app: Application | None = None
        self._children: dict[int, tuple[int, int]] = {}  # pidfd -> row and pid
        self._poller = select.poll()

    def prepare(self) -> Unshareable | None:
        settings, preparation = self._settings, self._order.preparation
        extend_import_path(settings)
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
        self._poller.register(self._channel.socket, select.POLLIN)
        has_master = True
        kill_at = inf
        while has_master or self._children:
            timeout = None if kill_at == inf else max(kill_at - monotonic(), 0) * 1000
            for descriptor, _ in self._poller.poll(timeout):
                if descriptor in self._children:
                    self._reap(descriptor)
                elif not self._obey():
                    has_master = False
                    self._poller.unregister(self._channel.socket)
                    kill_at = monotonic() + (self._order.stop_timeout or inf) + _KILL_GRACE
            if monotonic() >= kill_at:
                kill_at = inf
                self._kill(None)

    def _obey(self) -> bool:
        delivery = self._channel.receive()
        if delivery is None:
            return False
        match delivery.message:
            case Fork(row):
                self._fork(row, delivery.descriptors)
            case Kill(row):
                self._kill(row)
        close_all(delivery.descriptors)
        return True

    def _fork(self, row: int, descriptors: list[int]) -> None:
        life.flush_streams()  # or each worker would write what is buffered again
        try:
            pid = os.fork()
        except OSError as error:
            self._channel.log("error", f"cannot fork a worker: {error.strerror}")
            return
        if pid == 0:
            try:
                self._channel.close()
                close_all(self._children)
                life.live(self._order, self._app, row, descriptors)
            finally:
                os._exit(1)  # never back into the template's loop, or its exit handlers
        pidfd = os.pidfd_open(pid)
        self._children[pidfd] = (row, pid)
        self._poller.register(pidfd, select.POLLIN)

    def _kill(self, row: int | None) -> None:
        for pidfd, (child_row, _) in self._children.items():
            if row in (None, child_row):
                with contextlib.suppress(ProcessLookupError):
                    signal.pidfd_send_signal(pidfd, signal.SIGKILL)

    def _reap(self, pidfd: int) -> None:
        _, pid = self._children.pop(pidfd)
        self._poller.unregister(pidfd)
        os.close(pidfd)
        try:
            status = os.waitpid(pid, 0)[1]
        except ChildProcessError:  # the app handles SIGCHLD itself
            status = 0
        self._channel.tell(Exited(pid, status))
        try:
            run_hook("hook.child_exit", self._settings.hook_child_exit, pid)
        except LoadError as error:
            self._channel.log("error", str(error))


def main(descriptor: int) -> None:
    # While it imports, nothing here would notice that the master has been killed.
    die_with_parent(True)
    channel = Channel.adopt(descriptor)
    delivery = channel.receive()
    if delivery is None or not isinstance(order := delivery.message, Load):
        return
    setproctitle(f"fpm: template {order.settings.name}")
    set_dumpable(order.is_dumpable)
    sys.argv[:] = ["fpm"]
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    template = Template(channel, order)
    try:
        unshareable = template.prepare()
    except LoadError as error:
        channel.fail(str(error))
        life.exit_process(1)
    if unshareable is not None:
        channel.tell(unshareable)
        life.exit_process(0)
    # The collector writes to every object that it visits, which would unshare its page.
    gc.collect()
    gc.freeze()
    die_with_parent(False)
    channel.tell(Loaded())
    template.serve()
    life.exit_process(0)
