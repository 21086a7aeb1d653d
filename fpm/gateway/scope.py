"""A request as an ASGI scope."""

from collections.abc import Awaitable, Callable
from functools import lru_cache
from typing import Any

from fpm.wire.request import Request

Scope = dict[str, Any]
Event = dict[str, Any]
AsgiApp = Callable[
    [Scope, Callable[[], Awaitable[Event]], Callable[[Event], Awaitable[None]]], Awaitable[None]
]

_HTTP_VERSIONS = {"HTTP/1.0": "1.0", "HTTP/2.0": "2", "HTTP/3.0": "3"}
# Told 2.4 or later, Starlette stops listening for a disconnect, and a quiet stream never ends.
_VERSIONS = {"version": "3.0", "spec_version": "2.3"}
# Copying a dict that has every key costs half as much as building one.
_USUAL: Scope = {
    "type": "http",
    "http_version": "1.1",
    "root_path": "",
    **dict.fromkeys(("method", "scheme", "path", "raw_path", "query_string", "headers")),
    **dict.fromkeys(("asgi", "client", "server", "state", "extensions")),
}


def make_scope(request: Request, state: dict[str, Any]) -> Scope:
    scope = _USUAL.copy()
    origin, path = request.origin, request.path
    if request.version != "HTTP/1.1":
        scope["http_version"] = _HTTP_VERSIONS.get(request.version, "1.1")
    if request.mount:
        scope["root_path"] = _as_utf8(request.mount)
        path = request.mount + path
    scope["asgi"] = _VERSIONS.copy()
    scope["method"] = request.method
    scope["scheme"] = origin.scheme
    scope["path"] = path if path.isascii() else _as_utf8(path)
    scope["raw_path"] = request.target.encode("latin-1").partition(b"?")[0]
    scope["query_string"] = request.query.encode("latin-1")
    scope["headers"] = request.layout.header_pairs(request.values)
    if origin.client_host:
        scope["client"] = (origin.client_host, _port(origin.client_port) or 0)
    scope["server"] = (origin.server_host, _port(origin.server_port))
    scope["state"] = state.copy()
    scope["extensions"] = {"http.response.pathsend": {}}
    return scope


def _as_utf8(text: str) -> str:
    return text.encode("latin-1").decode(errors="replace")


@lru_cache(maxsize=1024)
def _port(text: str) -> int | None:
    return int(text) if text.isdecimal() and len(text) < 6 else None
