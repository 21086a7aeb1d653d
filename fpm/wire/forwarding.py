"""Whose word counts about a request's client and scheme."""

import ipaddress
from collections.abc import Callable, Iterable
from functools import lru_cache

from msgspec.structs import replace

from fpm.wire.request import Origin, Request

FORWARDED_FOR = "x-forwarded-for"
FORWARDED_PROTO = "x-forwarded-proto"

_SCHEMES = {"http": "http", "https": "https", "ws": "http", "wss": "https"}
_LONGEST_ADDRESS = 45


def plain_address(address: str | bytes) -> str:
    """The usual spelling, with IPv4 as itself where a socket for both families has wrapped it."""
    parsed = ipaddress.ip_address(address)
    return str(getattr(parsed, "ipv4_mapped", None) or parsed)


@lru_cache(maxsize=1024)
def _forwarded_address(host: str) -> str:
    try:
        return "" if "%" in host else plain_address(host)  # any text may follow a zone's %
    except ValueError:
        return ""


class Networks:
    """A set of peers, given as networks, `unix` or `*`. A peer with no host is on a unix socket."""

    def __init__(self, entries: Iterable[str]) -> None:
        entries = set(entries)
        self.is_everyone = "*" in entries
        self._has_unix = "unix" in entries
        self._networks = [ipaddress.ip_network(e, strict=False) for e in entries - {"*", "unix"}]
        self.holds: Callable[[str], bool] = lru_cache(maxsize=1024)(self._holds)

    def _holds(self, host: str) -> bool:
        if self.is_everyone or not host:
            return self.is_everyone or self._has_unix
        address = ipaddress.ip_address(host)
        return any(address in network for network in self._networks)


class Forwarding:
    def __init__(
        self,
        trusted_proxies: Iterable[str],
        scheme_proxies: Iterable[str],
        warn: Callable[[str], None],
    ) -> None:
        self._proxies = Networks(trusted_proxies)
        self._scheme_proxies = Networks([*trusted_proxies, *scheme_proxies])
        self._warn: Callable[[str], None] | None = warn

    def true_origin(self, request: Request) -> Origin:
        origin = request.origin
        peer = origin.client_host
        if (proto := request.header(FORWARDED_PROTO)) is not None:
            if not self._scheme_proxies.holds(peer):
                self._ignored("X-Forwarded-Proto", peer)
            elif scheme := _SCHEMES.get(proto.rpartition(",")[2].strip().lower()):
                origin = replace(origin, scheme=scheme)
        if (hops := request.header(FORWARDED_FOR)) is not None:
            if not self._proxies.holds(peer):
                self._ignored("X-Forwarded-For", peer)
            elif client := self._client(hops):
                origin = replace(origin, client_host=client, client_port="0")
        return origin

    def _client(self, hops: str) -> str:
        """Read from the right, since the client can write whatever it likes on the left."""
        client = ""
        for hop in reversed(hops.split(",")):
            host = _without_port(hop.strip())
            if len(host) > _LONGEST_ADDRESS or not (host := _forwarded_address(host)):
                break
            client = host
            if self._proxies.is_everyone or not self._proxies.holds(host):
                break
        return client

    def _ignored(self, header: str, peer: str) -> None:
        if self._warn is not None:
            self._warn(
                f"ignoring {header} from a peer that is not in trusted_proxies ({peer or 'unix'})"
            )
            self._warn = None


def _without_port(hop: str) -> str:
    if hop.startswith("["):
        return hop[1:].partition("]")[0]
    return hop.partition(":")[0] if hop.count(":") == 1 else hop
