"""The uwsgi protocol: a block of CGI variables, the body, and an HTTP response up to the close."""

import struct

from fpm.wire.bodies import Sized
from fpm.wire.cgi import CgiWire
from fpm.wire.errors import Refusal, head_too_large
from fpm.wire.request import Origin, Request
from fpm.wire.response import ResponseHead

_PACKET_HEADER = struct.Struct("<BHB")  # kind, size, and a second modifier that WSGI leaves unused


class Uwsgi(CgiWire):
    name = "uwsgi"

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
        head = data[:end]
        strings = _split_strings(head)
        request = self._request(head, strings[::2], strings[1::2], origin)
        if request.length:
            request.decoder = Sized(request.length)
        return request

    def message(self, request: Request, head: ResponseHead, body: bytes) -> bytes:
        return self.last_message(b"", head, body)

    def last_message(self, data: bytes, head: ResponseHead, body: bytes) -> bytes:
        return b"HTTP/1.1 %b\r\n%b" % (head.text, body)


def _split_strings(packet: bytes) -> list[bytes]:
    strings = []
    at = _PACKET_HEADER.size
    last = len(packet) - 1
    while at < last:
        start = at + 2
        at = start + packet[at] + (packet[at + 1] << 8)
        strings.append(packet[start:at])
    if at != len(packet) or len(strings) % 2:
        raise Refusal(400, "the uwsgi variables are malformed")
    return strings
