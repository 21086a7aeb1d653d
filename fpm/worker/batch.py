"""Finished responses that wait a moment, so that several are written in a row.

A write that wakes the client costs far more than one that finds it awake. For a small Flask view
that is a sixth of the whole. So while other requests are ready too, the responses go out together.
"""

from __future__ import annotations

from collections import deque
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fpm.worker.connection import Connection

LONGEST_HOLD = 0.001  # or until the call that is running then has ended, or is seen to be slow


class Batch(deque[tuple["Connection", bytes]]):
    """Its connections have moved on as if they were answered, so send it before touching one."""

    def send(self) -> None:
        while self:
            connection, message = self.popleft()
            connection.send_held(message)
