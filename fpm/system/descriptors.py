"""Raw descriptors: passing them between processes, and what can be asked of them."""

import contextlib
import os
import resource
import select
import socket
import struct
from array import array
from collections.abc import Iterable, Iterator, Sequence

_CREDENTIALS = struct.Struct("iII")  # pid, uid, gid
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)


def send_packet(sock: socket.socket, data: bytes, descriptors: Sequence[int]) -> None:
    rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array("i", descriptors))]
    sock.sendmsg([data], rights if descriptors else [], socket.MSG_NOSIGNAL)


def receive_packet(
    sock: socket.socket, size: int, room: int, flags: int = 0
) -> tuple[bytes, list[int], int]:
    """The data, up to about `room` descriptors, and the sender's pid if SO_PASSCRED is on."""
    space = socket.CMSG_SPACE(4 * room if room else _CREDENTIALS.size)
    data, ancillary, _, _ = sock.recvmsg(size, space, flags | socket.MSG_CMSG_CLOEXEC)
    descriptors = array("i")
    sender = 0
    for _, kind, payload in ancillary:
        if kind == socket.SCM_RIGHTS:
            descriptors.frombytes(payload)
        elif kind == socket.SCM_CREDENTIALS:
            sender = _CREDENTIALS.unpack(payload)[0]
    return data, descriptors.tolist(), sender


def peer_credentials(sock: socket.socket) -> tuple[int, int]:
    """The pid and uid at the other end of a unix socket."""
    packed = sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    pid, uid, _ = _CREDENTIALS.unpack(packed)
    return pid, uid


def close_all(descriptors: Iterable[int]) -> None:
    for descriptor in descriptors:
        os.close(descriptor)


def void(descriptor: int) -> None:
    """Close the file but keep its number taken, for a holder that cannot be told at once."""
    with contextlib.suppress(OSError):  # with no descriptor to spare, the holder closes it later
        null = os.open(os.devnull, os.O_RDONLY)
        os.dup2(null, descriptor, inheritable=False)
        os.close(null)


def first_scarce_descriptor() -> int:
    """Numbers are given out lowest first, so one this high means that few are left."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return limit - min(limit // 4, 512)


def adopt_socket(descriptor: int) -> socket.socket:
    sock = socket.socket(fileno=descriptor)
    sock.setblocking(False)
    return sock


@contextlib.contextmanager
def borrowed_socket(descriptor: int) -> Iterator[socket.socket]:
    # SOCK_NONBLOCK keeps an app's socket.setdefaulttimeout() from applying.
    sock = socket.socket(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK, fileno=descriptor)
    try:
        yield sock
    finally:
        sock.detach()


def half_close(descriptor: int) -> None:
    with contextlib.suppress(OSError), borrowed_socket(descriptor) as sock:
        sock.shutdown(socket.SHUT_WR)


def reset_on_close(descriptor: int) -> None:
    with contextlib.suppress(OSError), borrowed_socket(descriptor) as sock:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)


def await_events(descriptor: int, events: int, seconds: float = 0) -> int:
    """Those of the poll events that are ready, or become so in time."""
    poller = select.poll()
    poller.register(descriptor, events)
    ready = poller.poll(seconds * 1000)
    return ready[0][1] if ready else 0
