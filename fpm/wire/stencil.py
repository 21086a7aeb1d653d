"""Reading a head in one step, when its fields have the same names as the last one's.

A parser calls back into Python for each field, and FastCGI and uwsgi have no parser in C at all.
So a layout that keeps coming is compiled to one regular expression. It matches only heads that
the parser would read the same way, and any other head goes to the parser.
"""

import re
from collections.abc import Callable, Sequence
from operator import itemgetter

Stencil = Callable[[str], re.Match[str] | None]

# Compiling takes about a millisecond, which this many requests repay.
SIGHTINGS_TO_COMPILE = 256

_MAX_PATTERN = 8192
_REQUEST_LINE = r"([A-Z]++) (/[!-~]*+) (HTTP/1\.[01])\r\n"
_HEADER_VALUE = r"([!-~\x80-\xff][\t -~\x80-\xff]*+)(?<![\t ])\r\n"


def no_stencil(text: str) -> None:
    return None


def _compile(pattern: str, fields: int) -> Stencil:
    if fields < 2 or len(pattern) > _MAX_PATTERN:
        return no_stencil
    return re.compile(pattern, re.DOTALL).match


def header_stencil(names: Sequence[str]) -> Stencil:
    """Its groups are the method, the target, the version and each value."""
    fields = "".join(f"{re.escape(name)}: {_HEADER_VALUE}" for name in names)
    return _compile(rf"{_REQUEST_LINE}{fields}\r\n", len(names))


class Sizes(dict[int, str]):
    """How a binary protocol writes the size of a name or a value."""

    def __init__(self, encode: Callable[[int], bytes], pattern: str, come_first: bool) -> None:
        self._encode = encode
        self.pattern = pattern
        self.come_first = come_first  # both sizes precede the name
        self.update((size, self[size]) for size in range(512))

    def __missing__(self, size: int) -> str:
        return self._encode(size).decode("latin-1")

    def agree(self, sizes: Sequence[str], values: Sequence[str]) -> bool:
        """Whether the values that a stencil found have the sizes that were sent with them."""
        return bool(itemgetter(*map(len, values))(self) == sizes)


def variable_stencil(names: Sequence[str], constants: dict[int, str], sizes: Sizes) -> Stencil:
    """Its groups are the size and the value of each variable that is not a constant.

    A value is taken to run up to the first byte of the next name's size. That is a guess, which
    the caller checks with `Sizes.agree`.
    """
    pattern = ""
    for position, name in enumerate(names):
        if position in constants:
            size, value = re.escape(sizes[len(constants[position])]), re.escape(constants[position])
        else:
            following = names[position + 1 : position + 2]
            any_byte = f"[^{re.escape(sizes[len(following[0])][0])}]" if following else "."
            size, value = f"({sizes.pattern})", f"({any_byte}*+)"
        middle = size + re.escape(name) if sizes.come_first else re.escape(name) + size
        pattern += re.escape(sizes[len(name)]) + middle + value
    return _compile(pattern + r"\Z", len(names) - len(constants))
