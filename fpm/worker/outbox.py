"""What a connection has been given to send and its client has not yet taken."""

import os
from collections import deque
from collections.abc import Iterable
from itertools import islice, takewhile
from typing import cast

from fpm.gateway.exchange import FileSlice
from fpm.wire.base import Buffer

MAX_BUFFERS = 256  # in one write
_MAX_FILE_WRITE = 4 * 1024 * 1024  # so that one fast download cannot hold up the others


class Outbox:
    def __init__(self) -> None:
        self.parts: deque[Buffer | FileSlice] = deque()
        self.size = 0  # bytes in memory
        self.deadline = 0.0

    def add(self, parts: Iterable[Buffer | FileSlice]) -> None:
        for part in parts:
            if isinstance(part, FileSlice):
                self.parts.append(part._replace(descriptor=os.dup(part.descriptor)))
            elif part:
                self.parts.append(part)
                self.size += len(part)

    def flush(self, connection: int) -> bool:
        """Write what the socket will take, and say whether it took any. May raise OSError."""
        try:
            if isinstance(self.parts[0], FileSlice):
                self._send_file(connection, self.parts[0])
            else:
                self._send_buffers(connection)
        except BlockingIOError:
            return False
        return True

    def _send_buffers(self, connection: int) -> None:
        run = takewhile(lambda part: not isinstance(part, FileSlice), self.parts)
        buffers = cast(list[Buffer], list(islice(run, MAX_BUFFERS)))
        sent = os.writev(connection, buffers)
        self.size -= sent
        rest = unsent(buffers, sent)
        for _ in range(len(buffers) - len(rest)):
            self.parts.popleft()
        if rest:
            self.parts[0] = rest[0]

    def _send_file(self, connection: int, file: FileSlice) -> None:
        sent = os.sendfile(
            connection, file.descriptor, file.offset, min(file.size, _MAX_FILE_WRITE)
        )
        if not sent:
            raise OSError("the file shrank while it was being sent")
        if sent < file.size:
            self.parts[0] = FileSlice(file.descriptor, file.offset + sent, file.size - sent)
        else:
            self.parts.popleft()
            os.close(file.descriptor)

    def discard(self) -> None:
        for part in self.parts:
            if isinstance(part, FileSlice):
                os.close(part.descriptor)
        self.parts.clear()


def unsent(buffers: list[Buffer], sent: int) -> list[Buffer]:
    for index, buffer in enumerate(buffers):
        if sent < len(buffer):
            return [memoryview(buffer)[sent:], *buffers[index + 1 :]]
        sent -= len(buffer)
    return []
