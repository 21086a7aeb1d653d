"""What the master and the template give a worker to work with."""

import socket
from collections.abc import Callable
from dataclasses import dataclass

from fpm.config.settings import PoolSettings
from fpm.ipc.channel import Channel
from fpm.ipc.messages import Assign, Endpoint, Load
from fpm.ipc.scoreboard import Scoreboard
from fpm.system.descriptors import adopt_socket
from fpm.wire.protocols import Protocols


@dataclass(frozen=True)
class Post:
    settings: PoolSettings
    stop_timeout: float
    protocols: Protocols
    index: int  # its row of the scoreboard
    channel: Channel
    stack_dump: int
    scoreboard: Scoreboard
    feed: socket.socket
    returns: socket.socket
    listeners: list[tuple[socket.socket, Endpoint]]
    access_log: int | None
    note_serving: Callable[[], None]  # for the template, which kills the rest if the master dies

    @classmethod
    def receive(
        cls,
        channel: Channel,
        order: Load,
        protocols: Protocols,
        index: int,
        note_serving: Callable[[], None],
    ) -> "Post | None":
        """None if the master has gone."""
        delivery = channel.receive()
        if delivery is None or not isinstance(delivery.message, Assign):
            return None
        stack_dump, scoreboard, feed, returns, *rest = delivery.descriptors
        listeners = [
            (adopt_socket(descriptor), endpoint)
            for descriptor, endpoint in zip(rest, delivery.message.endpoints, strict=False)
        ]
        return cls(
            order.settings, order.stop_timeout, protocols, index, channel, stack_dump,
            Scoreboard(scoreboard), adopt_socket(feed), adopt_socket(returns), listeners,
            rest[-1] if len(rest) > len(listeners) else None, note_serving,
        )  # fmt: skip
