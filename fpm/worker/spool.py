"""A request body that is gathered before the app sees it: in memory, then on disk."""

import contextlib
import io
import os
import tempfile
from typing import IO

from fpm.ipc.scoreboard import SPOOLED, Row, Scoreboard
from fpm.wire.errors import Refusal

MAX_IN_MEMORY = 256 * 1024
_MEMORY_PER_WORKER = 32 * 1024 * 1024
_MAX_CHUNKS = 64  # each is an object, so a trickled body would take many times its size


class SpoolSpace:
    """The room for bodies: disk across the pool, and memory in this worker."""

    def __init__(self, scoreboard: Scoreboard, row: Row, disk_limit: int) -> None:
        self.memory_left = _MEMORY_PER_WORKER
        self._scoreboard = scoreboard
        self._cells = row.cells
        self._disk_limit = disk_limit

    def require_disk(self, size: int) -> None:
        if self._disk_limit and sum(self._scoreboard.column(SPOOLED)) + size > self._disk_limit:
            raise Refusal(503, "the bodies being buffered have filled request.max_spool")

    def count_disk(self, size: int) -> None:
        self._cells[SPOOLED] += size


class WholeBody(io.BytesIO):
    """One that came with its head, and needs no spool."""

    def open(self) -> IO[bytes]:
        return self

    def position(self) -> int:
        return self.tell()

    def close(self) -> None:
        """It holds nothing that must be given back, and the watchdog may still ask."""


class Spool:
    def __init__(self, space: SpoolSpace) -> None:
        self.size = 0
        self.file: IO[bytes] | None = None
        self._space = space
        self._chunks: list[bytes] = []
        self._reader: IO[bytes] | None = None

    @classmethod
    def adopt(cls, space: SpoolSpace, descriptor: int, size: int) -> "Spool":
        """Take over another worker's file, whose first `size` bytes are the body so far."""
        spool = cls(space)
        os.ftruncate(descriptor, size)
        spool.file = open(descriptor, "r+b")  # noqa: SIM115 (close() closes it)
        spool.file.seek(0)
        spool.size = size
        space.count_disk(size)
        return spool

    def append(self, chunk: bytes) -> None:
        size = len(chunk)
        if (
            self.file is None
            and self.size + size <= MAX_IN_MEMORY
            and size <= self._space.memory_left
        ):
            self._chunks.append(chunk)
            self._space.memory_left -= size
            if len(self._chunks) > _MAX_CHUNKS:
                self._chunks = [self.in_memory()]
        else:
            self._space.require_disk(size)
            try:
                self.write_after_body(chunk)
            except OSError as error:
                raise Refusal(503, f"the body cannot be buffered: {error.strerror}") from None
            self._space.count_disk(size)
        self.size += size

    def write_after_body(self, data: bytes) -> int:
        """Move the body to disk, write `data` behind it, and return the file's descriptor."""
        if self.file is None:
            with contextlib.ExitStack() as on_error:
                file = on_error.enter_context(tempfile.TemporaryFile(prefix="fpm-"))
                write_all(file.fileno(), self.in_memory(), 0)
                on_error.pop_all()
            self.file = file
            self._chunks = []
            self._space.memory_left += self.size
            self._space.count_disk(self.size)
        write_all(self.file.fileno(), data, self.size)
        return self.file.fileno()

    def in_memory(self) -> bytes:
        return b"".join(self._chunks)

    def open(self) -> IO[bytes]:
        if self.file is None:
            self._reader = io.BytesIO(self.in_memory())
            return self._reader
        self.file.truncate(self.size)  # a hand-off that failed has left data behind the body
        return self.file

    def position(self) -> int:
        """How far the app has read. Another thread may ask."""
        with contextlib.suppress(ValueError):  # the app has closed it
            if self.file is not None:
                return os.lseek(self.file.fileno(), 0, os.SEEK_CUR)
            if self._reader is not None:
                return self._reader.tell()
        return 0

    def close(self) -> None:
        if self.file is None:
            self._space.memory_left += self.size
        else:
            self._space.count_disk(-self.size)
            self.file.close()


Body = Spool | WholeBody


def write_all(descriptor: int, data: bytes, offset: int) -> None:
    written = 0
    while written < len(data):
        written += os.pwrite(descriptor, memoryview(data)[written:], offset + written)
