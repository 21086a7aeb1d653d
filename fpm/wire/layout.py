"""All that follows from the names of a request's fields, worked out once for each sequence.

A site sees few distinct sequences of names, however much the values vary. So a request costs
one lookup here, in place of a translation and several checks for each of its fields.
"""

from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

from fpm.wire.errors import too_many_fields

HIDDEN = ""  # the key of a field that a WSGI app must not see

# Bodies reach the app decoded, and HTTP_PROXY would redirect the app's own HTTP clients.
_HIDDEN_HEADERS = frozenset({b"transfer-encoding", b"proxy"})
_UNPREFIXED_HEADERS = frozenset({b"content-type", b"content-length"})

_CACHED_NAME_BYTES = 256 * 1024


class Layout:
    """For each field, its CGI key and, if it is a header, its name in lower case."""

    def __init__(self, keys: Sequence[str], headers: Sequence[bytes | None]) -> None:
        self.keys = tuple(keys)
        self.headers = tuple(name for name in headers if name is not None)
        self.header_positions = tuple(at for at, name in enumerate(headers) if name is not None)
        self.has_variables = len(self.headers) < len(self.keys)
        self.positions: dict[bytes, list[int]] = {}
        for position, name in zip(self.header_positions, self.headers, strict=True):
            self.positions.setdefault(name, []).append(position)
        self.repeats = [
            (keys[positions[0]], b"; " if name == b"cookie" else b", ", positions)
            for name, positions in self.positions.items()
            if len(positions) > 1
        ]
        self.is_irregular = bool(self.repeats) or HIDDEN in self.keys

    def fill(self, variables: dict[str, str], values: list[bytes]) -> None:
        """Set the CGI variable of each field."""
        for key, value in zip(self.keys, values):  # noqa: B905 (a keyword doubles zip's cost)
            variables[key] = value.decode("latin-1")
        if self.is_irregular:
            for key, separator, positions in self.repeats:
                variables[key] = separator.join([values[at] for at in positions]).decode("latin-1")
            variables.pop(HIDDEN, None)

    def header_pairs(self, values: list[bytes]) -> list[tuple[bytes, bytes]]:
        if not self.has_variables:
            return [*zip(self.headers, values)]  # noqa: B905
        return [
            (name, values[at])
            for name, at in zip(self.headers, self.header_positions)  # noqa: B905
            if values[at] or name not in _UNPREFIXED_HEADERS
        ]


def cgi_key(header: bytes) -> str:
    # X_Foo would share its key with X-Foo, which a proxy may have set.
    if b"_" in header or header in _HIDDEN_HEADERS:
        return HIDDEN
    key = header.upper().replace(b"-", b"_").decode("latin-1")
    return key if header in _UNPREFIXED_HEADERS else f"HTTP_{key}"


AnyLayout = TypeVar("AnyLayout", bound=Layout)


class Layouts(dict[tuple[bytes, ...], AnyLayout], Generic[AnyLayout]):
    """Layouts by their names. It starts afresh when full, since clients choose the names."""

    def __init__(self, make: Callable[[tuple[bytes, ...]], AnyLayout], max_fields: int) -> None:
        self._make = make
        self._max_fields = max_fields
        self._size = 0

    def __missing__(self, names: tuple[bytes, ...]) -> AnyLayout:
        if len(names) > self._max_fields:
            raise too_many_fields()
        size = sum(map(len, names)) + 32 * len(names)
        self._size += size
        if self._size > _CACHED_NAME_BYTES:
            self.clear()
            self._size = size
        layout = self[names] = self._make(names)
        return layout
