"""A worker's second thread. It runs while the app holds the first, so orders and limits hold."""

import os
import select
import sys
import threading
import traceback
from math import inf
from time import monotonic

from fpm.ipc.channel import Delivery
from fpm.ipc.messages import (
    ACTIVE_INTERVAL,
    Active,
    Drain,
    DumpStacks,
    ReplaceAccessLog,
    Stacks,
    Stop,
)
from fpm.ipc.scoreboard import WATCHDOG_DUE
from fpm.worker.limits import Limits
from fpm.worker.stacks import all_stacks
from fpm.worker.switchboard import Doze, Switchboard

_UNWIND_SECONDS = 1.5  # once all is over, for the main thread to come back from the app
_LONGEST_DOZE = 86400.0
_HASTY_SWITCH_INTERVAL = 0.0001


class Watchdog:
    def __init__(self, board: Switchboard) -> None:
        self._board = board
        self._channel = board.post.channel
        self._limits = Limits(board)
        self._poller = select.poll()
        self._poller.register(self._channel.socket, select.POLLIN)
        self._poller.register(board.watchdog_alarm, select.POLLIN)
        self._seen_poll = 0.0
        self._exit_at = inf
        self._tell_active_at = inf if board.post.settings.pm == "static" else 0.0

    def start(self) -> None:
        threading.Thread(target=self._run, name="fpm-watchdog", daemon=True).start()

    def allow_for_exit(self) -> None:
        """The main thread is back, and goes on to the app's own shutdown."""
        self._exit_at = monotonic() + (self._board.post.stop_timeout or inf) + _UNWIND_SECONDS
        self._board.wake_watchdog()

    def _run(self) -> None:
        try:
            while True:
                self._wait(*self._look_in_haste())
        except BaseException:
            self._channel.log("error", f"the watchdog failed\n{traceback.format_exc()}")
            os._exit(1)

    def _look_in_haste(self) -> Doze:
        """Beside an app that computes, each system call here costs a switch interval of 5 ms."""
        usual = sys.getswitchinterval()
        sys.setswitchinterval(_HASTY_SWITCH_INTERVAL)
        hasty = sys.getswitchinterval()
        doze = self._look(monotonic())
        if sys.getswitchinterval() == hasty:  # otherwise the app has just chosen its own
            sys.setswitchinterval(usual + 5e-7)  # it is rounded down to microseconds
        return doze

    def _look(self, now: float) -> Doze:
        board = self._board
        board.look_in(now)
        check_at = min(self._limits.check(now), self._check_exit(now))
        seen, self._seen_poll = self._seen_poll, board.polled_at
        if board.polled_at != seen and now >= self._tell_active_at:
            self._tell_active_at = now + ACTIVE_INTERVAL
            self._channel.tell(Active())
        # Asked first without the baton, since taking it would interrupt a busy worker.
        if board.doze(board.polled_at == seen) is not None:
            with board.baton:
                if (doze := board.doze(board.polled_at == seen)) is not None:
                    board.is_watchdog_dozing = True
                    # Under the baton, or this could overwrite the mark of whoever wakes it.
                    until = min(doze.until, check_at, now + _LONGEST_DOZE)
                    board.cells[WATCHDOG_DUE] = until
                    return doze._replace(until=until)
        until = board.cells[WATCHDOG_DUE] = min(check_at, now + board.watchdog_interval)
        return Doze(until, wakes_on_events=False)

    def _wait(self, until: float, wakes_on_events: bool) -> None:
        board = self._board
        if wakes_on_events:
            self._poller.register(board.epoll, select.POLLIN)
        ready = self._poller.poll(max(until - monotonic(), 0) * 1000)
        board.is_watchdog_dozing = False
        board.cells[WATCHDOG_DUE] = monotonic()
        if wakes_on_events:
            self._poller.unregister(board.epoll)
        for fd, _ in ready:
            if fd == board.watchdog_alarm:
                os.eventfd_read(fd)
            elif fd == self._channel.socket.fileno():
                delivery = self._channel.receive()
                with board.baton:
                    board.now = monotonic()
                    self._obey(delivery)

    def _obey(self, delivery: Delivery | None) -> None:
        board = self._board
        if delivery is None:
            self._poller.unregister(self._channel.socket)
            board.departure.stop(board.now + (board.post.stop_timeout or inf), has_master=False)
            return
        match delivery.message:
            case Drain(deadline, keep_websockets):
                board.departure.drain(deadline, keep_websockets)
            case Stop(deadline):
                board.departure.stop(deadline, has_master=True)
            case ReplaceAccessLog() if board.access_log is not None:
                board.access_log.replace(delivery.descriptors[0])
            case DumpStacks():
                self._channel.tell(Stacks(all_stacks(board)))

    def _check_exit(self, now: float) -> float:
        board = self._board
        if board.departure.is_over and self._exit_at == inf and not board.has_returned:
            self._exit_at = now + _UNWIND_SECONDS
        if now >= self._exit_at:
            if board.has_returned:
                self._channel.log("warning", "the app's shutdown outlasted process_control_timeout")
            if board.access_log is not None:
                board.access_log.flush()
            os._exit(0)
        return self._exit_at
