"""Finished responses that wait a moment, so that several are written and counted in a row.

A write that wakes the client costs far more than one that finds it awake, and fpm's own code runs
at a third of its speed when it takes turns with a framework's. So while other requests are ready
too, all that follows a response is put off.
"""

from __future__ import annotations

from collections import deque
from typing import TYPE_CHECKING

from fpm.gateway.exchange import ClientGone

if TYPE_CHECKING:
    from fpm.worker.connection import Connection

LONGEST_HOLD = 0.001  # or until the call that is running then has ended, or is seen to be slow


class Batch(deque["Connection"]):
    """Connections that hold a response."""

    def send(self) -> None:
        while self:
            connection = self.popleft()
            message, connection.held = connection.held, b""
            try:
                if not connection.is_gone:
                    connection.write(message)
            except ClientGone:
                pass
            if connection.exchange is not None:
                connection.move_on(connection.exchange)
