"""FastCGI in the responder role, one request at a time on each connection."""

import struct

from fpm.wire.base import Buffer
from fpm.wire.bodies import RECORD_HEADER, STDIN, StdinRecords
from fpm.wire.cgi import CgiWire
from fpm.wire.errors import Interjection, Refusal, head_too_large
from fpm.wire.request import Origin, Request
from fpm.wire.response import ResponseHead
from fpm.wire.stencil import Sizes

VERSION = 1
BEGIN_REQUEST, END_REQUEST, PARAMS, STDOUT = 1, 3, 4, 6
GET_VALUES, GET_VALUES_RESULT, UNKNOWN_TYPE = 9, 10, 11
RESPONDER = 1
KEEP_CONN = 1
MAX_CONTENT = 0xFFF8

_HEADER_SIZE = RECORD_HEADER.size
_MAX_HEAD_RECORDS = 2048  # an unfinished head is walked again at each read


def _record(kind: int, request_id: int, content: bytes = b"") -> bytes:
    return RECORD_HEADER.pack(VERSION, kind, request_id, len(content), 0) + content


def _ending(request_id: int) -> bytes:
    return _record(STDOUT, request_id) + _record(END_REQUEST, request_id, bytes(8))


_USUAL_ENDING = _ending(1)
# FastCGI cannot say "close". nginx drops a connection on which anything follows the end of a
# request, so this keeps it from sending a POST into one that is about to close.
_DO_NOT_REUSE = _record(GET_VALUES_RESULT, 0)
# nginx takes a plain close, or an error status in END_REQUEST, for a complete response.
_INVALID_RECORD = bytes(_HEADER_SIZE)


# As proxies send a request: one record that begins it, one of parameters, and an empty one.
_USUAL_OPENING = struct.Struct("!10sB5x4sHBx")
_USUAL_BEGINNING = _record(BEGIN_REQUEST, 1, RESPONDER.to_bytes(2) + bytes(6))[:10]
_END_OF_PARAMS = _record(PARAMS, 1)
_USUAL_PARAMS = _END_OF_PARAMS[:4]
_USUAL_NO_BODY = _record(STDIN, 1)


def _encode_size(size: int) -> bytes:
    return size.to_bytes(1) if size < 128 else (size | 1 << 31).to_bytes(4)


class FastCgi(CgiWire):
    name = "fastcgi"
    sends_files = False
    sizes = Sizes(_encode_size, r"[\x00-\x7f]|\x80...", come_first=True)

    def parse(self, data: bytes, origin: Origin, seen: int = 0) -> Request | None:
        if (records := self._read_usual_records(data) or self._read_records(data)) is None:
            return None
        request_id, flags, block, end = records
        no_body = _USUAL_NO_BODY if request_id == 1 else _record(STDIN, request_id)
        has_no_body = data.startswith(no_body, end)
        request = self._request(data[: end + _HEADER_SIZE if has_no_body else end], block, origin)
        request.fastcgi_id = request_id
        request.fastcgi_keep_conn = request.keep_alive = flags & KEEP_CONN == KEEP_CONN
        if not has_no_body:
            length = request.length
            request.decoder = StdinRecords(request_id, length or self.max_body, length > 0)
        elif request.length:
            raise Refusal(400, "the body does not match CONTENT_LENGTH")
        return request

    def _read_usual_records(self, data: bytes) -> tuple[int, int, bytes, int] | None:
        """As `_read_records`, without its loop."""
        start = _USUAL_OPENING.size
        if len(data) > start:
            beginning, flags, params, size, padding = _USUAL_OPENING.unpack_from(data)
            end = start + size + padding
            is_usual = beginning == _USUAL_BEGINNING and params == _USUAL_PARAMS
            if is_usual and size and end <= self.max_head and data.startswith(_END_OF_PARAMS, end):
                return 1, flags, data[start : start + size], end + _HEADER_SIZE
        return None

    def _read_records(self, data: bytes) -> tuple[int, int, bytes, int] | None:
        """The request's id, its flags, its parameters and where they end, once they are whole."""
        begin = b""
        params: list[bytes] = []
        at = request_id = 0
        while True:
            start = at + _HEADER_SIZE
            if start > len(data):
                return None
            version, kind, record_id, size, padding = RECORD_HEADER.unpack_from(data, at)
            if version != VERSION:
                raise Refusal(400, "the request is not valid FastCGI")
            at = start + size + padding
            if at > self.max_head or len(params) > _MAX_HEAD_RECORDS:
                raise head_too_large()
            if at > len(data):
                return None
            content = data[start : start + size]
            if kind == PARAMS and begin and record_id == request_id:
                if not size:
                    break
                params.append(content)
            elif kind == BEGIN_REQUEST and not begin and record_id and size == 8:
                begin, request_id = content, record_id
            elif begin:
                raise Refusal(400, "the FastCGI request was broken off")
            else:
                raise Interjection(at, _answer_stray(kind, record_id, content))
        if begin[0] or begin[1] != RESPONDER:
            raise Refusal(501, "only FastCGI's responder role is served")
        return request_id, begin[2], b"".join(params), at

    @staticmethod
    def split(block: bytes) -> tuple[list[str], list[str]]:
        text = block.decode("latin-1")
        names = []
        values = []
        at = 0
        end = len(block)
        try:
            while at < end:
                name_size = block[at]
                value_size = block[at + 1]
                if name_size < 128 and value_size < 128:
                    at += 2
                else:
                    name_size, at = _read_size(block, at)
                    value_size, at = _read_size(block, at)
                middle = at + name_size
                names.append(text[at:middle])
                at = middle + value_size
                values.append(text[middle:at])
        except IndexError:
            at = -1
        if at != end:
            raise Refusal(400, "the FastCGI parameters are malformed")
        return names, values

    def message(self, request: Request, head: ResponseHead, body: bytes) -> bytes:
        size = len(head.text) + len(body) + len(b"Status: \r\n")
        if size <= MAX_CONTENT and request.keep_alive == request.fastcgi_keep_conn:
            # What `_stdout` and `closing` would give, without their calls and a second copy.
            request_id = request.fastcgi_id
            header = RECORD_HEADER.pack(VERSION, STDOUT, request_id, size, 0)
            ending = _USUAL_ENDING if request_id == 1 else _ending(request_id)
            return b"".join((header, b"Status: ", head.text, b"\r\n", body, ending))
        content = b"".join((b"Status: ", head.text, b"\r\n", body))
        return b"".join(_stdout(request.fastcgi_id, content) + self.closing(request, head))

    def opening(self, request: Request, head: ResponseHead) -> list[Buffer]:
        return _stdout(request.fastcgi_id, b"Status: %b\r\n" % head.text)

    def frame(self, request: Request, head: ResponseHead, data: bytes) -> list[Buffer]:
        return _stdout(request.fastcgi_id, data)

    def closing(self, request: Request, head: ResponseHead) -> list[Buffer]:
        ending = _USUAL_ENDING if request.fastcgi_id == 1 else _ending(request.fastcgi_id)
        if request.fastcgi_keep_conn and not request.keep_alive:
            return [ending, _DO_NOT_REUSE]
        return [ending]

    def breaking_off(self, request: Request, head: ResponseHead) -> bytes:
        return _INVALID_RECORD

    def last_message(self, data: bytes, head: ResponseHead, body: bytes) -> bytes:
        request_id = int.from_bytes(data[2:4]) or 1
        # As php-fpm, say nothing of a 200: health-check scripts skip the head by counting lines.
        content = (b"Status: %b\r\n%b" % (head.text, body)).removeprefix(b"Status: 200 OK\r\n")
        records = _stdout(request_id, content)
        is_kept = int.from_bytes(data[10:11]) & KEEP_CONN
        return b"".join([*records, _ending(request_id), _DO_NOT_REUSE if is_kept else b""])


def _stdout(request_id: int, data: bytes) -> list[Buffer]:
    if len(data) <= MAX_CONTENT:
        return [RECORD_HEADER.pack(VERSION, STDOUT, request_id, len(data), 0), data]
    parts: list[Buffer] = []
    view = memoryview(data)
    for start in range(0, len(data), MAX_CONTENT):
        content = view[start : start + MAX_CONTENT]
        parts += (RECORD_HEADER.pack(VERSION, STDOUT, request_id, len(content), 0), content)
    return parts


def _answer_stray(kind: int, request_id: int, content: bytes) -> bytes:
    """Answer a record that comes between requests. Leftovers of a request get nothing."""
    if request_id:
        return b""
    if kind != GET_VALUES:
        return _record(UNKNOWN_TYPE, 0, bytes([kind]).ljust(8, b"\0"))
    is_asked = "FCGI_MPXS_CONNS" in FastCgi.split(content)[0]
    return _record(GET_VALUES_RESULT, 0, b"\x0f\x01FCGI_MPXS_CONNS0" if is_asked else b"")


def _read_size(block: bytes, at: int) -> tuple[int, int]:
    if block[at] < 128:
        return block[at], at + 1
    return int.from_bytes(block[at : at + 4]) & 0x7FFFFFFF, at + 4
