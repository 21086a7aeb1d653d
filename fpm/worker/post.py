"""What the master gives a worker to work with."""

import socket
from collections.abc import Callable
from dataclasses import dataclass

from fpm.config.settings import PoolSettings
from fpm.ipc.channel import Channel
from fpm.ipc.messages import Assign, Endpoint
from fpm.ipc.scoreboard import Scoreboard
from fpm.system.descriptors import adopt_socket


@dataclass(frozen=True)
class Post:
    settings: PoolSettings
    stop_timeout: float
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
        settings: PoolSettings,
        stop_timeout: float,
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
            settings, stop_timeout, index, channel, stack_dump, Scoreboard(scoreboard),
            adopt_socket(feed), adopt_socket(returns), listeners,
            rest[-1] if len(rest) > len(listeners) else None, note_serving,
        )  # fmt: skip
