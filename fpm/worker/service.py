"""The time in which a worker serves, whichever way it runs the app."""

import contextlib
import os
from collections.abc import Iterator

from fpm.ipc.messages import Interface, Ready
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


def _let_go(board: Switchboard) -> None:
    """A child that the app forks must not keep clients, or the master, from seeing a close."""
    post = board.post
    sockets = [post.channel.socket, post.feed, post.returns, *(sock for sock, _ in post.listeners)]
    for descriptor in [*board.connections, *(sock.fileno() for sock in sockets)]:
        if descriptor >= 0:
            void(descriptor)
