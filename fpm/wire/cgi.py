"""Requests that a proxy has already parsed into CGI variables: FastCGI and uwsgi."""

from functools import partial
from operator import itemgetter

from fpm.config.settings import PoolSettings
from fpm.wire.base import Wire
from fpm.wire.bodies import declared_length
from fpm.wire.errors import Refusal
from fpm.wire.layout import HIDDEN, Layout, Layouts, cgi_key
from fpm.wire.paths import below, is_under, locate
from fpm.wire.request import Origin, Request

_PROXY_VARIABLES = 64  # allowed beside request.max_headers

_READ_VARIABLES = (
    "REQUEST_METHOD", "REQUEST_URI", "QUERY_STRING", "SERVER_PROTOCOL",
    "SCRIPT_NAME", "PATH_INFO", "DOCUMENT_URI", "HTTPS", "REQUEST_SCHEME",
    "REMOTE_ADDR", "REMOTE_PORT", "SERVER_NAME", "SERVER_PORT", "CONTENT_LENGTH",
)  # fmt: skip


class _VariableLayout(Layout):
    def __init__(self, names: tuple[bytes, ...], trust_remote_user: bool) -> None:
        keys = [_visible_key(name, trust_remote_user) for name in names]
        # A variable that is set twice takes its last value.
        last = {key: position for position, key in enumerate(keys)}
        headers = [
            _header_name(key) if key.startswith("HTTP_") or last[key] == position else None
            for position, key in enumerate(keys)
        ]
        super().__init__(keys, headers)
        self.has_variables = True
        # The position after the last stands for a variable that was not sent.
        self.pick = itemgetter(*[last.get(key, len(keys)) for key in _READ_VARIABLES])


def _visible_key(name: bytes, trust_remote_user: bool) -> str:
    key = name.decode("latin-1")
    if key.startswith("HTTP_"):
        return key if cgi_key(name[5:].lower().replace(b"_", b"-")) == key else HIDDEN
    if key.startswith("wsgi.") or (key == "REMOTE_USER" and not trust_remote_user):
        return HIDDEN
    return key


def _header_name(key: str) -> bytes | None:
    if key.startswith("HTTP_") or key in ("CONTENT_TYPE", "CONTENT_LENGTH"):
        return key.removeprefix("HTTP_").encode("latin-1").lower().replace(b"_", b"-")
    return None


class CgiWire(Wire):
    def __init__(self, settings: PoolSettings) -> None:
        super().__init__(settings)
        make = partial(_VariableLayout, trust_remote_user=settings.trust_remote_user)
        self._layouts = Layouts(make, self.max_fields + _PROXY_VARIABLES)

    def _request(
        self, head: bytes, names: list[bytes], values: list[bytes], peer: Origin
    ) -> Request:
        layout = self._layouts[tuple(names)]
        values.append(b"")
        # One decode for all of them costs less than one each.
        picked = b"\0".join(layout.pick(values)).decode("latin-1").split("\0")
        if len(picked) != len(_READ_VARIABLES):
            raise Refusal(400, "a CGI variable holds a NUL")
        (
            method, target, query, version, script, path_info, document, https, scheme,
            client_host, client_port, server_host, server_port, length,
        ) = picked  # fmt: skip
        if not method:
            raise Refusal(400, "REQUEST_METHOD is missing")

        mount, path = locate(script, path_info, document, target)
        if root := self.root_path:
            mount, path = root, below(root, mount + path if is_under(mount + path, root) else path)
        if not target:
            target = f"{script}{path_info}?{query}" if query else script + path_info
        origin = Origin(
            client_host or peer.client_host,
            client_port if client_host else peer.client_port,
            server_host or peer.server_host,
            server_port or peer.server_port,
            "https" if scheme == "https" or (https and https.lower() != "off") else "http",
        )
        request = Request(
            self, head, f"{method} {target}".encode("latin-1"), method, target,
            version or "HTTP/1.0", script or path_info, mount, path, query,
            origin, layout, values, False,
        )  # fmt: skip
        if length:
            request.length = declared_length(length.encode("latin-1"), self.max_body)
        return request
