"""A connection on its way between processes, with whatever has been read from it.

Workers pass connections to the master on the pool's returns socket. The master passes them to
whichever worker is free on the pool's feed.
"""

import os
import select
import socket
from typing import NamedTuple

import msgspec

from fpm.config.listen import Protocol
from fpm.system.descriptors import close_all, receive_packet, send_packet

MAX_INLINE = 8 * 1024  # more than this travels in a file, so that a long queue takes little memory
# A client that half-closes after its request is still answered, unless it had to wait this long.
PATIENCE = 0.1

_MAX_PACKET = 2 * MAX_INLINE


class Parcel(msgspec.Struct, array_like=True, gc=False):
    protocol: Protocol
    has_proxy_header: bool
    origin: tuple[str, str, str, str]
    deadline: float  # for the client to go on
    since: float = 0.0  # when it began to wait for a worker
    awaits_worker: bool = False  # otherwise it waits for the client
    awaits_page: bool = False  # it asks for the status or ping path
    data: bytes = b""  # the head, then what has not been decoded
    body: bytes = b""
    decoder: bytes = b""
    expects_continue: bool = False
    # Where there is a file, it holds the body and then the data.
    body_size: int = 0
    data_size: int = 0

    @property
    def departure_events(self) -> int:
        """The poll events that say the client has left. TCP cannot tell that from a half-close."""
        return select.POLLRDHUP if self.origin[0] else select.POLLHUP


class Handoff(NamedTuple):
    parcel: Parcel
    connection: int
    file: int | None = None

    def read_data(self, limit: int) -> bytes:
        if self.file is None:
            return self.parcel.data
        return os.pread(self.file, min(self.parcel.data_size, limit), self.parcel.body_size)

    def close(self) -> None:
        close_all(self._descriptors())

    def close_file(self) -> None:
        if self.file is not None:
            os.close(self.file)

    def send(self, sock: socket.socket) -> int:
        """Return the message's size, or 0 if there is no room now. The descriptors stay open."""
        packet = _encode(self.parcel)
        try:
            send_packet(sock, packet, self._descriptors())
        except OSError:
            return 0
        return len(packet)

    def _descriptors(self) -> list[int]:
        return [self.connection] if self.file is None else [self.connection, self.file]


_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(Parcel).decode


def open_conveyor() -> tuple[socket.socket, socket.socket]:
    """The receiving and the sending end of a feed or a returns socket."""
    ends = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK)
    ends[0].shutdown(socket.SHUT_WR)
    return ends


def receive(sock: socket.socket) -> Handoff | None:
    """The next connection, or None if none waits. Have two descriptors to spare."""
    try:
        # The feed's own flag is shared with the workers, and any of them could clear it.
        packet, descriptors, _ = receive_packet(sock, _MAX_PACKET, 2, socket.MSG_DONTWAIT)
    except (BlockingIOError, ConnectionError):
        return None
    try:
        return Handoff(_decode(packet), *descriptors) if descriptors else None
    except (msgspec.DecodeError, UnicodeDecodeError):
        close_all(descriptors)
        return None
