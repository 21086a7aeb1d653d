"""A pool's shared memory: one row for each worker, which only that worker writes.

There are no locks, since a killed worker would hold one for ever. A cell is one aligned store,
so it is never torn. The record of the current request is longer, so it carries its start time
at both ends, and a reader that finds them different tries again.
"""

import mmap
import os
import struct
from bisect import bisect_left
from dataclasses import dataclass
from typing import cast

from fpm.ipc.snapshot import BUCKET_BOUNDS, STATUS_CLASSES, Histogram, RequestSnapshot
from fpm.system.linux import memory_file, seal_size

ROWS = 8192  # a row takes memory only once it is used
MASTER_ROW = 0

# The cells of a worker's row. Times are on the monotonic clock.
AVAILABLE = 0  # would start a request at once
DRAINING = 1
CONNECTIONS = 2
SPOOLED = 3  # bytes of request bodies on disk; the master's row has it too
INFLIGHT = 4
SERVED = 5
ENDED_AT = 6
LATENCY_SUM = 7
WATCHDOG_DUE = 8  # when the worker's second thread has promised to run next
POLLED_AT = 9
_COUNTS = 10  # by status class and latency bucket, so that a request costs one increment

# The cells of the master's row.
ROWS_USED = 5
QUEUED = 6  # requests that wait for a worker
HELD = 7  # connections that the master has and a worker may yet need to serve

_BUCKETS = len(BUCKET_BOUNDS) + 1
_FIRST_BUCKETS = [_COUNTS + (status // 100 - 1) * _BUCKETS for status in range(600)]
_CELLS = 128
_ROW_SIZE = _CELLS * 8
_RECORD_AT = (_COUNTS + len(STATUS_CLASSES) * _BUCKETS) * 8
_RECORD = struct.Struct("dq256sd")  # start, content length, request line, start
_READ_TRIES = 8


class Scoreboard:
    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self._memory = memoryview(mmap.mmap(descriptor, ROWS * _ROW_SIZE))
        self._cells = self._memory.cast("d")

    @classmethod
    def create(cls) -> "Scoreboard":
        descriptor = memory_file("fpm-scoreboard")
        os.ftruncate(descriptor, ROWS * _ROW_SIZE)
        # A worker that shrank the file would kill the master with SIGBUS.
        seal_size(descriptor)
        return cls(descriptor)

    def row(self, index: int) -> "Row":
        return Row(self._memory[index * _ROW_SIZE : (index + 1) * _ROW_SIZE])

    def column(self, cell: int) -> list[float]:
        """One cell of every row in use, the master's first."""
        end = int(_sane(self._cells[ROWS_USED])) * _CELLS
        return cast("list[float]", self._cells[cell:end:_CELLS].tolist())

    def close(self) -> None:
        os.close(self.descriptor)


@dataclass
class Tally:
    """Finished requests."""

    responses: dict[str, int]
    latency: Histogram

    @classmethod
    def empty(cls) -> "Tally":
        return cls(dict.fromkeys(STATUS_CLASSES, 0), Histogram())

    def __add__(self, other: "Tally") -> "Tally":
        responses = {name: count + other.responses[name] for name, count in self.responses.items()}
        return Tally(responses, self.latency + other.latency)


class Row:
    def __init__(self, memory: memoryview) -> None:
        self._memory = memory
        self.cells = cast("list[float]", memory.cast("d"))

    def show_request(self, began: float, length: int, line: bytes) -> None:
        _RECORD.pack_into(self._memory, _RECORD_AT, began, length, line, began)

    def count(self, status: int, seconds: float) -> float:
        """Add a finished request, and return how many this worker has served."""
        cells = self.cells
        cells[_FIRST_BUCKETS[status] + bisect_left(BUCKET_BOUNDS, seconds)] += 1.0
        cells[LATENCY_SUM] += seconds
        cells[SERVED] = served = cells[SERVED] + 1.0
        return served

    # The master's side follows. It may be root, and trusts none of these bytes.

    def clear(self) -> None:
        self._memory[:] = bytes(_ROW_SIZE)

    def read(self, cell: int) -> float:
        return _sane(self.cells[cell])

    def tally(self) -> Tally:
        counts = [int(_sane(count)) for count in self.cells[_COUNTS : _RECORD_AT // 8]]
        by_class = [counts[at : at + _BUCKETS] for at in range(0, len(counts), _BUCKETS)]
        responses = dict(zip(STATUS_CLASSES, map(sum, by_class), strict=True))
        buckets = [*map(sum, zip(*by_class, strict=True))]
        return Tally(responses, Histogram(buckets, self.read(LATENCY_SUM)))

    def request(self, now: float) -> tuple[float, RequestSnapshot] | None:
        """The oldest request in flight or else the last, and when it began."""
        for _ in range(_READ_TRIES):
            record = _RECORD.unpack_from(self._memory, _RECORD_AT)
            began, length, line, began_again = record
            if began == began_again and record == _RECORD.unpack_from(self._memory, _RECORD_AT):
                break
        else:
            return None
        if not _sane(began):
            return None
        ended = now if self.read(INFLIGHT) else self.read(ENDED_AT)
        return began, describe_request(line.rstrip(b"\0"), length, ended - began)


def describe_request(line: bytes, length: int, seconds: float) -> RequestSnapshot:
    method, _, rest = line.decode(errors="backslashreplace").partition(" ")
    uri = rest.partition(" HTTP/1.")[0]
    return RequestSnapshot(method, uri, max(length, 0), max(seconds, 0.0))


def _sane(number: float) -> float:
    return number if 0 <= number < 2**53 else 0.0
