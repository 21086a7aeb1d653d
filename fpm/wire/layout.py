"""All that follows from the names of a request's fields, worked out once for each sequence.

A site sees few distinct sequences of names, however much the values vary. So a request costs
one lookup here, in place of a translation and several checks for each of its fields.
"""

from collections.abc import Callable, Iterable, Sequence
from itertools import repeat
from typing import Any, Generic, TypeVar

from fpm.wire.errors import too_many_fields
from fpm.wire.stencil import Stencil, no_stencil

HIDDEN = ""  # the key of a field that a WSGI app must not see

# Bodies reach the app decoded, and HTTP_PROXY would redirect the app's own HTTP clients.
_HIDDEN_HEADERS = frozenset({"transfer-encoding", "proxy"})
_UNPREFIXED_HEADERS = frozenset({"content-type", "content-length"})

_CACHED_NAME_BYTES = 256 * 1024
_LATIN_1 = repeat("latin-1")


class Layout:
    """For each field, its CGI key and, if it is a header, its name in lower case."""

    def __init__(self, keys: Sequence[str], headers: Sequence[str | None]) -> None:
        self.keys = tuple(keys)
        self.constants: dict[str, str] = {}  # variables that every request of this layout has
        self.positions: dict[str, list[int]] = {}
        for position, name in enumerate(headers):
            if name is not None:
                self.positions.setdefault(name, []).append(position)
        self.repeats = [
            (keys[positions[0]], "; " if name == "cookie" else ", ", positions)
            for name, positions in self.positions.items()
            if len(positions) > 1
        ]
        self.is_irregular = bool(self.repeats) or HIDDEN in self.keys
        self.raw_names = tuple(name.encode("latin-1") for name in headers if name is not None)
        self.stencil: Stencil = no_stencil
        self.sightings = 0  # by the parser
        self.environ: dict[str, Any] | None = None  # the WSGI gateway's, for it to copy

    def fill(self, variables: dict[str, str], values: Sequence[str]) -> None:
        """Set the CGI variable of each field, but for the constants."""
        variables.update(zip(self.keys, values))  # noqa: B905 (a keyword doubles zip's cost)
        if self.is_irregular:
            for key, separator, positions in self.repeats:
                variables[key] = separator.join([values[at] for at in positions])
            variables.pop(HIDDEN, None)

    def header_pairs(self, values: Iterable[str]) -> list[tuple[bytes, bytes]]:
        return [*zip(self.raw_names, map(str.encode, values, _LATIN_1))]  # noqa: B905


def cgi_key(header: str) -> str:
    # X_Foo would share its key with X-Foo, which a proxy may have set.
    if "_" in header or header in _HIDDEN_HEADERS or not header.isascii():
        return HIDDEN
    key = header.upper().replace("-", "_")
    return key if header in _UNPREFIXED_HEADERS else f"HTTP_{key}"


AnyLayout = TypeVar("AnyLayout", bound=Layout)


class Layouts(dict[tuple[Any, ...], AnyLayout], Generic[AnyLayout]):
    """Layouts by their names. It starts afresh when full, since clients choose the names."""

    def __init__(self, make: Callable[[tuple[Any, ...]], AnyLayout], max_fields: int) -> None:
        self._make = make
        self._max_fields = max_fields
        self._size = 0

    def __missing__(self, names: tuple[Any, ...]) -> AnyLayout:
        if len(names) > self._max_fields:
            raise too_many_fields()
        size = sum(map(len, names)) + 32 * len(names)
        self._size += size
        if self._size > _CACHED_NAME_BYTES:
            self.clear()
            self._size = size
        layout = self[names] = self._make(names)
        return layout
