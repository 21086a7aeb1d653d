"""Requests that a proxy has already parsed into CGI variables: FastCGI and uwsgi."""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import compress
from operator import itemgetter
from typing import ClassVar

from fpm.config.settings import PoolSettings
from fpm.wire.base import Wire
from fpm.wire.bodies import declared_length
from fpm.wire.errors import Refusal
from fpm.wire.layout import HIDDEN, Layout, Layouts, cgi_key
from fpm.wire.paths import below, is_under, locate
from fpm.wire.request import Origin, Request
from fpm.wire.stencil import SIGHTINGS_TO_COMPILE, Sizes, variable_stencil

_PROXY_VARIABLES = 64  # allowed beside request.max_headers
_SIGHTINGS_PER_SAMPLE = 8
_BODY_KEYS = ("CONTENT_TYPE", "CONTENT_LENGTH")
_BODY_HEADERS = (b"content-type", b"content-length")

_READ_VARIABLES = (
    "REQUEST_METHOD", "REQUEST_URI", "QUERY_STRING", "SERVER_PROTOCOL",
    "SCRIPT_NAME", "PATH_INFO", "DOCUMENT_URI", "HTTPS", "REQUEST_SCHEME",
    "REMOTE_ADDR", "REMOTE_PORT", "SERVER_NAME", "SERVER_PORT", "CONTENT_LENGTH",
)  # fmt: skip


class _VariableLayout(Layout):
    def __init__(
        self, trust_remote_user: bool, names: Sequence[str], constants: dict[str, str] | None = None
    ) -> None:
        keys = [_visible_key(name, trust_remote_user) for name in names]
        # A variable that is set twice takes its last value.
        last = {key: position for position, key in enumerate(keys)}
        headers = [
            _header_name(key) if _may_repeat(key) or last[key] == position else None
            for position, key in enumerate(keys)
        ]
        super().__init__(keys, headers)
        self._headers = [name is not None for name in headers]
        self._has_body_keys = any(key in _BODY_KEYS for key in keys)
        for name, value in (constants or {}).items():
            if (key := _visible_key(name, trust_remote_user)) != HIDDEN:
                self.constants[key] = value
        # Behind a request's values go these, for the variables that are not among them.
        self.others = tuple(self.constants.get(key, "") for key in _READ_VARIABLES)
        positions = (last.get(key, len(keys) + at) for at, key in enumerate(_READ_VARIABLES))
        self.pick = itemgetter(*positions)
        self.steady: dict[int, str] | None = None  # variables that have not been seen to change
        self.compiled: _VariableLayout | None = None
        self.compiled_constants = -1

    def header_pairs(self, values: Iterable[str]) -> list[tuple[bytes, bytes]]:
        pairs = super().header_pairs(compress(values, self._headers))
        if self._has_body_keys:  # which a proxy sends empty if there is no body
            return [pair for pair in pairs if pair[1] or pair[0] not in _BODY_HEADERS]
        return pairs


def _visible_key(name: str, trust_remote_user: bool) -> str:
    if name.startswith("HTTP_"):
        return name if cgi_key(name[5:].lower().replace("_", "-")) == name else HIDDEN
    if name.startswith("wsgi.") or (name == "REMOTE_USER" and not trust_remote_user):
        return HIDDEN
    return name


def _may_repeat(key: str) -> bool:
    # Debian's fastcgi_params sets HTTP_HOST, and a site that needs the port sets it again.
    return key.startswith("HTTP_") and key != "HTTP_HOST"


def _header_name(key: str) -> str | None:
    if key.startswith("HTTP_") or key in _BODY_KEYS:
        return key.removeprefix("HTTP_").lower().replace("_", "-")
    return None


class CgiWire(Wire):
    sizes: ClassVar[Sizes]

    def __init__(self, settings: PoolSettings) -> None:
        super().__init__(settings)
        self._make_layout = partial(_VariableLayout, settings.trust_remote_user)
        self._layouts = Layouts(self._make_layout, self.max_fields + _PROXY_VARIABLES)
        self._expected = self._make_layout(())

    @staticmethod
    @abstractmethod
    def split(block: bytes) -> tuple[list[str], list[str]]:
        """The names and the values in a block of variables."""

    def _request(self, head: bytes, block: bytes, peer: Origin) -> Request:
        layout = self._expected
        if match := layout.stencil(block.decode("latin-1")):
            groups = match.groups()
            values = groups[1::2]
        if not match or not self.sizes.agree(groups[::2], values):
            layout, values = self._read_variables(block)
        (
            method, target, query, version, script, path_info, document, https, scheme,
            client_host, client_port, server_host, server_port, length,
        ) = layout.pick(values + layout.others)  # fmt: skip
        if not method:
            raise Refusal(400, "REQUEST_METHOD is missing")

        mount, path = locate(script, path_info, document, target)
        if "\0" in path:
            raise Refusal(400, "the path holds a NUL")
        if root := self.root_path:
            mount, path = root, below(root, mount + path if is_under(mount + path, root) else path)
        if not target:
            target = f"{script}{path_info}?{query}" if query else script + path_info
        origin = Origin(
            client_host or peer.client_host,
            client_port if client_host else peer.client_port,
            server_host or ("localhost" if server_port else peer.server_host),
            server_port or peer.server_port,
            "https" if scheme == "https" or (https and https.lower() != "off") else "http",
        )
        request = Request(
            self, head, f"{method} {target}".encode("latin-1"), method, target,
            version or "HTTP/1.0", script or path_info, mount, path, query,
            origin, layout, values, False,
        )  # fmt: skip
        if length:
            request.length = declared_length(length, self.max_body)
        return request

    def _read_variables(self, block: bytes) -> tuple[_VariableLayout, tuple[str, ...]]:
        names, values = self.split(block)
        layout = self._layouts[tuple(names)]
        layout.sightings += 1
        if not layout.sightings % _SIGHTINGS_PER_SAMPLE:
            self._study(layout, names, values)
        if layout.compiled is not None:
            self._expected = layout.compiled
        return layout, tuple(values)

    def _study(self, layout: _VariableLayout, names: list[str], values: list[str]) -> None:
        """Half of a proxy's variables never change. As part of the stencil they cost nothing."""
        if layout.steady is None:
            layout.steady = {
                at: value
                for at, (name, value) in enumerate(zip(names, values, strict=True))
                if _may_be_constant(name, value) and names.count(name) == 1
            }
        steady = layout.steady = {at: v for at, v in layout.steady.items() if values[at] == v}
        if layout.sightings % SIGHTINGS_TO_COMPILE or len(steady) == layout.compiled_constants:
            return
        varying = [name for at, name in enumerate(names) if at not in steady]
        layout.compiled = self._make_layout(varying, {names[at]: steady[at] for at in steady})
        layout.compiled.stencil = variable_stencil(names, steady, self.sizes)
        layout.compiled_constants = len(steady)


def _may_be_constant(name: str, value: str) -> bool:
    is_header = name.startswith("HTTP_") or (name in _BODY_KEYS and value != "")
    return not is_header and len(value) <= 256
