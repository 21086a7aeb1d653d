"""Small sites in real frameworks. POST /upload answers with `digest` of the body.

GET /download sends the file `download` of the working folder.
GET /stream?until=NAME sends one event, and a second once there is a file NAME in $TEST_FOLDER.
"""

import asyncio
import os
import time
import zlib
from pathlib import Path

STREAM_HEADERS = {"Content-Type": "text/event-stream", "X-Accel-Buffering": "no"}
FIRST, SECOND = b"data: first\n\n", b"data: second\n\n"


def digest(pieces):
    size = checksum = 0
    for piece in pieces:
        size, checksum = size + len(piece), zlib.crc32(piece, checksum)
    return f"{size} {checksum}"


def digest_of_file(file):
    return digest(iter(lambda: file.read(1 << 18), b""))


def events(until):
    yield FIRST
    while not Path(os.environ["TEST_FOLDER"], until).exists():
        time.sleep(0.01)
    yield SECOND


async def async_events(until):
    yield FIRST
    while not Path(os.environ["TEST_FOLDER"], until).exists():
        await asyncio.sleep(0.01)
    yield SECOND
