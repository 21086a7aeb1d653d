"""The time in which a worker serves, whichever way it runs the app."""

import contextlib
import os
import signal
from collections.abc import Iterator
from functools import partial

from fpm.ipc.channel import Channel
from fpm.ipc.messages import Due, Interface, Ready
from fpm.system.descriptors import void
from fpm.system.processes import die_with_parent
from fpm.worker.switchboard import Switchboard
from fpm.worker.watchdog import Watchdog


@contextlib.contextmanager
def in_service(board: Switchboard, interface: Interface) -> Iterator[None]:
    die_with_parent(False)
    pid = os.getpid()
    os.register_at_fork(after_in_child=lambda: _let_go(board) if os.getppid() == pid else None)
    watchdog = Watchdog(board)
    board.open()
    _recycle_on_term(board.post.channel)
    board.post.note_serving()
    board.post.channel.tell(Ready(interface))
    watchdog.start()
    try:
        yield
    finally:
        board.has_returned = True
        watchdog.allow_for_exit()
        if board.access_log is not None:
            with board.baton:
                board.access_log.flush()


def _recycle_on_term(channel: Channel) -> None:
    """TERM is what `kill` sends, and what systemd sends to every process of a unit by default."""

    def on_term(*_: object) -> None:
        channel.tell(Due("operator"))

    def restore_in_child() -> None:
        if signal.getsignal(signal.SIGTERM) is on_term:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        unblock()

    if signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        return  # the app has a use for it
    signal.signal(signal.SIGTERM, on_term)
    signal.siginterrupt(signal.SIGTERM, False)
    # A child that the app forks must die of it, even if it is sent before the child first runs.
    unblock = partial(signal.pthread_sigmask, signal.SIG_UNBLOCK, [signal.SIGTERM])
    os.register_at_fork(
        before=partial(signal.pthread_sigmask, signal.SIG_BLOCK, [signal.SIGTERM]),
        after_in_parent=unblock,
        after_in_child=restore_in_child,
    )


def _let_go(board: Switchboard) -> None:
    """A child that the app forks must not keep clients, or the master, from seeing a close."""
    post = board.post
    sockets = [post.channel.socket, post.feed, post.returns, *(sock for sock, _ in post.listeners)]
    for descriptor in [*board.connections, *(sock.fileno() for sock in sockets)]:
        if descriptor >= 0:
            void(descriptor)
