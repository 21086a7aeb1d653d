"""The grammar of addresses."""

import ipaddress
import os
import re
from dataclasses import dataclass, replace
from typing import Literal, get_args

from fpm.config.kinds import Kind, absolute, expected
from fpm.system.address import Address

Protocol = Literal["auto", "http", "fastcgi", "uwsgi"]

_LONGEST_SOCKET_PATH = 107  # sun_path, less its NUL
_TCP = re.compile(r"(?:(?:\[(?P<v6>[^\]]+)\]|(?P<host>[\w.-]*|\*)):)?(?P<port>[0-9]{1,9})")


@dataclass(frozen=True)
class Listen:
    address: Address
    protocol: Protocol = "auto"  # `auto` tells HTTP from FastCGI by the first byte

    def __str__(self) -> str:
        return str(self.address) if self.protocol == "auto" else f"{self.protocol}://{self.address}"


def parse_listen(text: str) -> Listen:
    for protocol in get_args(Protocol)[1:]:
        if text.lower().startswith(f"{protocol}://"):
            return Listen(parse_address(text.partition("://")[2]), protocol)
    return Listen(parse_address(text))


def parse_address(text: str) -> Address:
    if match := re.fullmatch(r"fd://([0-9]{1,9})", text):
        return Address("fd", fd=int(match[1]))
    if match := re.fullmatch(r"unix:(?://)?(.*[^/])", text):
        return Address("unix", path=match[1])
    if match := _TCP.fullmatch(text.removeprefix("tcp://")):
        return _tcp_address(match["v6"], match["host"] or "", int(match["port"]))
    if text.lower().startswith("https://"):
        raise ValueError("fpm does not speak TLS; leave that to the proxy and use http://")
    # A bare word is more often a host without its port than a socket in the working folder.
    if re.fullmatch(r"(?!\w+:/).*(/.*[^/]|\.sock|\.socket)", text):
        return Address("unix", path=text)
    raise expected("host:port, [v6]:port, a port, /path, unix:path or fd://N", text)


def is_loopback(address: Address) -> bool:
    try:
        return ipaddress.ip_address(address.host).is_loopback
    except ValueError:
        return address.host == "localhost"


def _tcp_address(v6: str | None, host: str, port: int) -> Address:
    if port > 65535:
        raise expected("a port from 0 to 65535", str(port))
    if v6 or re.fullmatch(r"[0-9.]{2,}", host):
        try:
            host = str(ipaddress.IPv6Address(v6) if v6 else ipaddress.IPv4Address(host))
        except ValueError:
            raise expected(f"an IPv{6 if v6 else 4} address", v6 or host) from None
    return Address("tcp", host="" if host == "*" else host.lower(), port=port)


def _anchor_address(address: Address, folder: str) -> Address:
    if address.kind != "unix":
        return address
    path = absolute(address.path, folder)
    if len(os.fsencode(path)) > _LONGEST_SOCKET_PATH:
        raise ValueError(
            f"a socket's path may have {_LONGEST_SOCKET_PATH} bytes; {path!r} has more"
        )
    return replace(address, path=path)


def _anchor_listen(listen: Listen, folder: str) -> Listen:
    return replace(listen, address=_anchor_address(listen.address, folder))


LISTEN = Kind("address", parse_listen, anchor=_anchor_listen)
HTTP_ADDRESS = Kind(
    "address", lambda text: parse_address(text.removeprefix("http://")), anchor=_anchor_address
)
