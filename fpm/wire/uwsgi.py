"""The uwsgi protocol: a block of CGI variables, the body, and an HTTP response up to the close."""

import struct

from fpm.wire.bodies import Sized
from fpm.wire.cgi import CgiWire
from fpm.wire.errors import Refusal, head_too_large
from fpm.wire.request import Origin, Request
from fpm.wire.response import ResponseHead
from fpm.wire.stencil import Sizes

_PACKET_HEADER = struct.Struct("<BHB")  # kind, size, and a second modifier that WSGI leaves unused


class Uwsgi(CgiWire):
    name = "uwsgi"
    sizes = Sizes(lambda size: size.to_bytes(2, "little"), "..", come_first=False)

    def parse(self, data: bytes, origin: Origin, seen: int = 0) -> Request | None:
        if data[0] != 0:
            raise Refusal(400, "the request is not a uwsgi packet for WSGI")
        if len(data) < _PACKET_HEADER.size:
            return None
        end = _PACKET_HEADER.size + _PACKET_HEADER.unpack_from(data)[1]
        if end > self.max_head:
            raise head_too_large()
        if end > len(data):
            return None
        request = self._request(data[:end], data[_PACKET_HEADER.size : end], origin)
        if request.length:
            request.decoder = Sized(request.length)
        return request

    def message(self, request: Request, head: ResponseHead, body: bytes) -> bytes:
        return b"".join((b"HTTP/1.1 ", head.text, b"\r\n", body))

    def last_message(self, data: bytes, head: ResponseHead, body: bytes) -> bytes:
        return b"HTTP/1.1 %b\r\n%b" % (head.text, body)

    @staticmethod
    def split(block: bytes) -> tuple[list[str], list[str]]:
        text = block.decode("latin-1")
        strings = []
        at = 0
        last = len(block) - 1
        while at < last:
            start = at + 2
            at = start + block[at] + (block[at + 1] << 8)
            strings.append(text[start:at])
        if at != len(block) or len(strings) % 2:
            raise Refusal(400, "the uwsgi variables are malformed")
        return strings[::2], strings[1::2]
