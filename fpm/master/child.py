"""What the master keeps for any process below it: a channel, its output, and a deadline."""

import asyncio
import contextlib
import logging
import os
import signal
from abc import ABC, abstractmethod
from collections.abc import Callable
from math import inf
from time import monotonic

from fpm.config.settings import PoolSettings
from fpm.ipc.channel import Channel, Delivery
from fpm.ipc.messages import Failed, Log
from fpm.master.logs.child_output import ChildOutput
from fpm.master.logs.error_log import NOTICE, pool_log
from fpm.master.timer import Timer
from fpm.system import processes, resources

_LEVELS = {
    "error": logging.ERROR,
    "warning": logging.WARNING,
    "notice": NOTICE,
    "info": logging.INFO,
}
_MESSAGES_PER_TURN = 64


class Reaper:
    """Collects exit statuses. As a subreaper or as PID 1, the master also gets strangers'."""

    def __init__(self) -> None:
        self.expected: dict[int, Callable[[int], None]] = {}
        self._oom_kills_blamed = 0
        asyncio.get_running_loop().add_signal_handler(signal.SIGCHLD, self._reap)

    def blame_oom_kill(self, kills_at_birth: int) -> bool:
        """Whether the kernel has counted a kill since then that no other child explains."""
        explained = max(self._oom_kills_blamed, kills_at_birth)
        if is_unexplained := resources.oom_kills() > explained:
            self._oom_kills_blamed = explained + 1
        return is_unexplained

    def _reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while (exit := os.waitpid(-1, os.WNOHANG))[0]:
                if (callback := self.expected.get(exit[0])) is not None:
                    callback(exit[1])


class Child(ABC):
    def __init__(self, settings: PoolSettings, reaper: Reaper, catches_output: bool) -> None:
        self.settings = settings
        self.log = pool_log(settings.name)
        self.pid = 0
        self.failure = ""  # why it did not start, or why it was killed
        self.has_ended = False
        self.born = monotonic()
        self._oom_kills_at_birth = resources.oom_kills()
        self._reaper = reaper
        self._is_listening = False
        with contextlib.ExitStack() as on_error:
            self.output = None
            if catches_output:
                self.output = ChildOutput(settings.name, settings.decorate_workers_output)
                on_error.callback(self.output.close)
            self.channel, self.far_end = Channel.open()
            on_error.pop_all()
        asyncio.get_running_loop().add_reader(self.channel.socket, self.read_messages)
        self._is_listening = True
        self._kill_reason = ""
        self._kill_timer = Timer(lambda: self.kill(self._kill_reason))
        limit = settings.pm_start_timeout
        self.kill_at(self.born + (limit or inf), f"not ready within pm.start_timeout ({limit:g}s)")

    @abstractmethod
    def on_message(self, delivery: Delivery) -> None: ...

    @abstractmethod
    def on_end(self, wait_status: int | None) -> None: ...

    def on_silence(self) -> None:  # noqa: B027
        """The channel has closed."""

    def release_far_ends(self) -> None:
        """The child has its own copies now."""
        self.far_end.close()
        if self.output is not None:
            self.output.release_write_ends()

    def know_pid(self, pid: int) -> None:
        self.pid = pid
        self._reaper.expected[pid] = self.end
        if self.output is not None:
            self.output.pid = pid

    def kill_at(self, at: float, reason: str) -> None:
        self._kill_reason = reason
        self._kill_timer.set(at)

    def kill(self, reason: str) -> None:
        self.failure = self.failure or reason
        if self.pid and not self.has_ended:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)

    def describe_exit(self, wait_status: int) -> str:
        is_killed = os.WIFSIGNALED(wait_status) and os.WTERMSIG(wait_status) == signal.SIGKILL
        if is_killed and not self.failure and self._reaper.blame_oom_kill(self._oom_kills_at_birth):
            return "was killed by the kernel for lack of memory"
        return processes.describe_exit(wait_status)

    def read_messages(self) -> None:
        for _ in range(_MESSAGES_PER_TURN):
            if not self._is_listening:
                return
            try:
                delivery = self.channel.receive()
            except BlockingIOError:
                return
            if delivery is None:
                self.stop_listening()
                self.on_silence()
            elif isinstance(message := delivery.message, Log):
                self.log.log(_LEVELS[message.level], "%s", message.text)
            elif isinstance(message, Failed):
                self.failure = self.failure or message.text
            else:
                self.on_message(delivery)

    def stop_listening(self) -> None:
        if self._is_listening:
            self._is_listening = False
            asyncio.get_running_loop().remove_reader(self.channel.socket)
            self.channel.close()

    def end(self, wait_status: int | None) -> None:
        """The process has gone. Its status is None if nobody could tell."""
        self.read_messages()
        if not self.has_ended:
            self.discard()
            self.on_end(wait_status)

    def discard(self) -> None:
        self.has_ended = True
        self.stop_listening()
        self.release_far_ends()
        self._kill_timer.cancel()
        self._reaper.expected.pop(self.pid, None)
        if self.output is not None:
            self.output.flush()
