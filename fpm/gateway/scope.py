"""A request as an ASGI scope."""

from collections.abc import Awaitable, Callable
from typing import Any

from fpm.wire.request import Request

Scope = dict[str, Any]
Event = dict[str, Any]
AsgiApp = Callable[
    [Scope, Callable[[], Awaitable[Event]], Callable[[Event], Awaitable[None]]], Awaitable[None]
]

_HTTP_VERSIONS = {"HTTP/1.0": "1.0", "HTTP/2.0": "2", "HTTP/3.0": "3"}


def make_scope(request: Request, state: dict[str, Any]) -> Scope:
    origin = request.origin
    path = request.mount + request.path
    mount = request.mount
    if not path.isascii():
        path, mount = _as_utf8(path), _as_utf8(mount)
    return {
        "type": "http",
        "asgi": {"version": "3.0", "spec_version": "2.5"},
        "http_version": _HTTP_VERSIONS.get(request.version, "1.1"),
        "method": request.method,
        "scheme": origin.scheme,
        "root_path": mount,
        "path": path,
        "raw_path": request.target.partition("?")[0].encode("latin-1"),
        "query_string": request.query.encode("latin-1"),
        "headers": request.layout.header_pairs(request.values),
        "client": (origin.client_host, _port(origin.client_port) or 0)
        if origin.client_host
        else None,
        "server": (origin.server_host, _port(origin.server_port)),
        "state": state.copy(),
        "extensions": {"http.response.pathsend": {}},
    }


def _as_utf8(text: str) -> str:
    return text.encode("latin-1").decode(errors="replace")


def _port(text: str) -> int | None:
    return int(text) if text.isdecimal() else None
