"""Where a request body ends. Decoders are plain data, so a half-read body can change workers."""

import re
import struct
from typing import Literal

from msgspec import Struct

from fpm.wire.errors import Refusal, body_too_large

MAX_CHUNK_LINE = 4096
MAX_CHUNK_EXTRAS = 64 * 1024  # extensions and trailers, over the whole body

_TEXT = rb"[\t\x20-\x7e\x80-\xff]*"
_CHUNK_SIZE = re.compile(rb"([0-9A-Fa-f]{1,16})([ \t]*(?:;" + _TEXT + rb")?)\r\n")
_TRAILER = re.compile(rb"[!#$%&'*+.^_`|~0-9A-Za-z-]+:" + _TEXT + rb"\r\n")

RECORD_HEADER = struct.Struct("!BBHHBx")  # FastCGI: version, type, request id, size, padding
STDIN = 5


class _Decoder(Struct, tag=True, gc=False, kw_only=True):
    done: bool = False

    def feed(self, data: bytes) -> tuple[bytes, bytes]:
        """Return the body bytes in `data`, and what is left to feed again or to parse next."""
        raise NotImplementedError


class Sized(_Decoder):
    remaining: int

    def feed(self, data: bytes) -> tuple[bytes, bytes]:
        body, rest = data[: self.remaining], data[self.remaining :]
        self.remaining -= len(body)
        self.done = not self.remaining
        return body, rest


class Chunked(_Decoder):
    room: int  # bytes that the body may still have
    expecting: Literal["size", "data", "break", "trailer"] = "size"
    remaining: int = 0
    extras: int = 0

    def feed(self, data: bytes) -> tuple[bytes, bytes]:
        pieces = []
        at = 0
        while at < len(data) and not self.done:
            if self.expecting == "data":
                pieces.append(piece := data[at : at + self.remaining])
                at += len(piece)
                self.remaining -= len(piece)
                if not self.remaining:
                    self.expecting = "break"
            elif end := data.find(b"\n", at, at + MAX_CHUNK_LINE) + 1:
                self._take_line(data[at:end])
                at = end
            elif len(data) - at >= MAX_CHUNK_LINE:
                raise Refusal(400, "a line of the chunked body is too long")
            elif self.expecting == "break" and data[at:] != b"\r":
                raise Refusal(400, "the chunked body is malformed")
            else:
                break
        return b"".join(pieces), data[at:]

    def _take_line(self, line: bytes) -> None:
        if self.expecting == "size" and (match := _CHUNK_SIZE.fullmatch(line)):
            self.remaining = int(match[1], 16)
            self.room -= self.remaining
            self.extras += len(match[2])
            self.expecting = "data" if self.remaining else "trailer"
        elif self.expecting != "size" and line == b"\r\n":
            self.done = self.expecting == "trailer"
            self.expecting = "size"
        elif self.expecting == "trailer" and _TRAILER.fullmatch(line):
            self.extras += len(line)
        else:
            raise Refusal(400, "the chunked body is malformed")
        if self.room < 0:
            raise body_too_large()
        if self.extras > MAX_CHUNK_EXTRAS:
            raise Refusal(400, "the chunk extensions and trailers are too large")


class StdinRecords(_Decoder):
    """FastCGI's body: records up to an empty one, whether or not a length was declared."""

    request_id: int
    room: int
    must_fill: bool  # room is the declared length

    def feed(self, data: bytes) -> tuple[bytes, bytes]:
        pieces = []
        view = memoryview(data)
        at = 0
        while not self.done and (start := at + RECORD_HEADER.size) <= len(data):
            version, kind, request_id, size, padding = RECORD_HEADER.unpack_from(data, at)
            if (version, kind, request_id) != (1, STDIN, self.request_id):
                raise Refusal(400, "the FastCGI request was broken off")
            if start + size + padding > len(data):
                break
            pieces.append(view[start : start + size])
            at = start + size + padding
            self.room -= size
            self.done = not size
            if self.must_fill and (self.room < 0 or (self.done and self.room)):
                raise Refusal(400, "the body does not match CONTENT_LENGTH")
            if self.room < 0:
                raise body_too_large()
        return b"".join(pieces), data[at:]


class Tunnel(_Decoder):
    """Everything until the connection closes, for a WebSocket."""

    def feed(self, data: bytes) -> tuple[bytes, bytes]:
        return data, b""


Decoder = Sized | Chunked | StdinRecords | Tunnel


def declared_length(value: str, max_body: int) -> int:
    if not value.isdecimal() or len(value) > 19:
        raise Refusal(400, "Content-Length is not a number")
    if (length := int(value)) > max_body:
        raise body_too_large()
    return length
