"""The front of a pool's queue: a socket from which any free worker takes the next connection."""

import fcntl
import socket
import sys
import termios
from collections import deque
from collections.abc import Iterator

from fpm.ipc import handoff
from fpm.ipc.handoff import Handoff


class Feed:
    capacity = 64

    def __init__(self) -> None:
        self.outlet, self._inlet = handoff.open_conveyor()
        self._entries: deque[tuple[int, float]] = deque()  # size, and since when it has waited
        self._size = 0

    def __len__(self) -> int:
        return len(self._entries)

    @property
    def oldest_since(self) -> float | None:
        return self._entries[0][1] if self._entries else None

    def put(self, arrival: Handoff) -> bool:
        """Pass a connection on and close it here, unless there is no room."""
        size = arrival.send(self._inlet) if len(self) < self.capacity else 0
        if size:
            self._entries.append((size, arrival.parcel.since))
            self._size += size
            arrival.close()
        return bool(size)

    def taken(self) -> Iterator[float]:
        """Since when each had waited that workers have taken. The kernel's byte count tells."""
        if not self._entries:
            return
        unread = int.from_bytes(fcntl.ioctl(self.outlet, termios.FIONREAD, bytes(4)), sys.byteorder)
        while self._size > unread:
            size, since = self._entries.popleft()
            self._size -= size
            yield since

    def take_back(self) -> tuple[Handoff | None, list[float]]:
        """The oldest connection, and `taken` for those that workers got to first."""
        arrival = handoff.receive(self.outlet)
        taken = list(self.taken())
        return arrival, taken[:-1] if arrival is not None else taken

    def wake_all(self) -> None:
        """A message wakes one waiting worker. Repeating the outlet's half-close wakes them all."""
        self.outlet.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        self.outlet.close()
        self._inlet.close()
