"""A request, in the one form that every wire protocol makes and both gateways read."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from msgspec import Struct

if TYPE_CHECKING:
    from fpm.wire.base import Wire
    from fpm.wire.bodies import Decoder
    from fpm.wire.layout import Layout


class Origin(Struct, array_like=True, gc=False):
    """The two ends of a connection. On a unix socket only the server has a name, its path."""

    client_host: str
    client_port: str
    server_host: str
    server_port: str
    scheme: str = "http"


# A Struct is built in C, which costs a fifth of an __init__.
class Request(Struct, gc=False):
    """Text is Latin-1, so that it maps back to the bytes that were sent."""

    wire: Wire
    head: bytes  # as it arrived, so that another process can parse it again
    line: bytes  # begins with the method and the target
    method: str
    target: str
    version: str  # "HTTP/1.1"
    script: str  # what the status and ping paths are matched against
    mount: str
    path: str  # percent-decoded, below the mount
    query: str
    origin: Origin
    layout: Layout
    values: Sequence[str]  # in the order of the layout
    keep_alive: bool
    decoder: Decoder | None = None  # None if there is no body, or it is in `body`
    body: bytes = b""
    length: int = 0  # of the body, where it is declared
    expects_continue: bool = False
    fastcgi_id: int = 1
    fastcgi_keep_conn: bool = False

    def header(self, name: str) -> str | None:
        """The value of a header, given its name in lower case. Repeats are joined."""
        positions = self.layout.positions.get(name)
        if positions is None:
            return None
        if len(positions) == 1:
            return self.values[positions[0]]
        return ", ".join([self.values[position] for position in positions])

    def has_token(self, name: str, token: str) -> bool:
        """Whether a header that is a list, such as Connection, holds this word."""
        value = (self.header(name) or "").lower()
        return value == token or token in [word.strip(" \t") for word in value.split(",")]

    def absorb_body(self, data: bytes) -> bytes:
        """Take a body that came whole with the head, as most do, and return what follows it."""
        self.body = data[: self.length]
        self.decoder, self.expects_continue = None, False
        return data[self.length :]

    def has_unread_body(self) -> bool:
        return self.decoder is not None and not self.decoder.done
