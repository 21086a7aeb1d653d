"""One end of the socket between the master and a child."""

import contextlib
import signal
import socket
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from fpm.ipc.messages import Failed, Level, Log, Message
from fpm.system.descriptors import close_all, receive_packet, send_packet

MAX_MESSAGE = 160 * 1024
# The one signal that a live worker is sent: faulthandler answers it even while C holds the GIL.
DUMP_SIGNAL = signal.SIGRTMIN + 7

_MAX_TEXT = 24 * 1024
_MAX_DESCRIPTORS = 253  # the kernel's limit for one message

_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(Message).decode


class Delivery(NamedTuple):
    message: Message
    descriptors: list[int]
    sender: int  # a pid that the kernel vouches for, at the master's end


class Channel:
    def __init__(self, sock: socket.socket) -> None:
        self.socket = sock

    @classmethod
    def adopt(cls, descriptor: int) -> "Channel":
        """The child's end. It blocks, and takes descriptors."""
        sock = socket.socket(fileno=descriptor)
        sock.setblocking(True)
        sock.set_inheritable(False)
        return cls(sock)

    @classmethod
    def open(cls) -> tuple["Channel", socket.socket]:
        """The master's end, which never blocks and takes no descriptors, and the child's."""
        ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        ours.setblocking(False)
        ours.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
        return cls(ours), theirs

    def send(self, message: Message, descriptors: Sequence[int] = ()) -> None:
        send_packet(self.socket, _encode(message), descriptors)

    def tell(self, message: Message) -> None:
        """Send, unless the other end has gone or is not listening. Other means notice that."""
        with contextlib.suppress(OSError):
            self.send(message)

    def log(self, level: Level, text: str) -> None:
        self.tell(Log(level, _fit(text)))

    def fail(self, text: str) -> None:
        self.tell(Failed(_fit(text)))

    def receive(self) -> Delivery | None:
        """None at the end, or once the other end talks nonsense. May raise BlockingIOError."""
        room = _MAX_DESCRIPTORS if self.socket.getblocking() else 0
        try:
            data, descriptors, sender = receive_packet(self.socket, MAX_MESSAGE, room)
        except ConnectionError:
            # The other end left our messages unread. Its own are still there to be read.
            return self.receive()
        try:
            return Delivery(_decode(data), descriptors, sender)
        except (msgspec.DecodeError, UnicodeDecodeError):
            close_all(descriptors)
            return None

    def close(self) -> None:
        self.socket.close()


def _fit(text: str) -> str:
    """Keep both ends of a long text: a traceback has its subject first and its cause last."""
    if len(text) > _MAX_TEXT:
        text = f"{text[: _MAX_TEXT // 2]}\n[...]\n{text[-_MAX_TEXT // 2 :]}"
    return text.encode(errors="backslashreplace").decode()
