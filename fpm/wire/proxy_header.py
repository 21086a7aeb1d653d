"""The PROXY protocol, versions 1 and 2, by which a TCP proxy names the true client."""

import ipaddress
import re
import struct

from fpm.wire.errors import Refusal
from fpm.wire.forwarding import plain_address
from fpm.wire.request import Origin

_TEXT_START = b"PROXY "
_TEXT_LIMIT = 107
_TEXT_LINE = re.compile(rb"PROXY (?:UNKNOWN.*|TCP([46]) (\S+) (\S+) (\d{1,5}) (\d{1,5}))\r\n")

_BINARY_START = b"\r\n\r\n\0\r\nQUIT\n"
_BINARY_HEADER = struct.Struct("!12xBBH")
_LOCAL, _PROXIED = 0x20, 0x21
_ADDRESSES = {0x11: struct.Struct("!4s4sHH"), 0x21: struct.Struct("!16s16sHH")}


def read_proxy_header(data: bytes, origin: Origin) -> tuple[Origin, int] | None:
    """The origin that the header gives and the header's size, or None until it is whole."""
    try:
        if data.startswith(_TEXT_START):
            return _read_text(data, origin)
        if data.startswith(_BINARY_START):
            return _read_binary(data, origin)
    except (ValueError, struct.error):
        raise Refusal(400, "the PROXY header is malformed") from None
    if _TEXT_START.startswith(data) or _BINARY_START.startswith(data):
        return None
    raise Refusal(400, "listen.proxy_protocol is on, and the PROXY header is missing")


def _read_text(data: bytes, origin: Origin) -> tuple[Origin, int] | None:
    size = data.find(b"\n", 0, _TEXT_LIMIT) + 1
    if not size and len(data) < _TEXT_LIMIT:
        return None
    if not (match := _TEXT_LINE.fullmatch(data, 0, size)):
        raise ValueError
    if match[1] is None:
        return origin, size
    parse = ipaddress.IPv4Address if match[1] == b"4" else ipaddress.IPv6Address
    client, server = parse(match[2].decode("ascii")), parse(match[3].decode("ascii"))
    client_port, server_port = int(match[4]), int(match[5])
    if max(client_port, server_port) > 65535 or b"%" in match[0]:
        raise ValueError
    return _origin(client.packed, server.packed, client_port, server_port), size


def _read_binary(data: bytes, origin: Origin) -> tuple[Origin, int] | None:
    if len(data) < _BINARY_HEADER.size:
        return None
    command, family, length = _BINARY_HEADER.unpack_from(data)
    if command not in (_LOCAL, _PROXIED):
        raise ValueError
    size = _BINARY_HEADER.size + length
    if len(data) < size:
        return None
    if command == _LOCAL or family not in _ADDRESSES:
        return origin, size
    return _origin(*_ADDRESSES[family].unpack_from(data[_BINARY_HEADER.size : size])), size


def _origin(client: bytes, server: bytes, client_port: int, server_port: int) -> Origin:
    return Origin(plain_address(client), str(client_port), plain_address(server), str(server_port))
