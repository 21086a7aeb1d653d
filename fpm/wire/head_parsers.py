"""httptools and h11 behind one interface. They check a head's syntax and split its fields.

fpm frames bodies itself, so a parser only ever sees whole heads, and one serves a process.
"""

import re
from collections.abc import Callable
from types import SimpleNamespace

import httptools

# Returns the names and the values, or None if the head is malformed.
HeadParser = Callable[[bytes], tuple[tuple[bytes, ...], list[str]] | None]

# h11 takes these, and httptools does not: control bytes, a bare CR or LF, a folded line,
# a list of lengths, and a method in lower case.
_LAX_SYNTAX = re.compile(
    rb"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f]|\r(?!\n)|(?<!\r)\n|\n[ \t]|\ncontent-length:[^\r]*,"
    rb"|\A[^ ]*(?-i:[a-z])",
    re.IGNORECASE,
)


def httptools_parser() -> HeadParser:
    # Closures, since httptools calls these for each header and attributes would cost more.
    names: list[bytes] = []
    values: list[str] = []
    feed: Callable[[bytes], None]

    def on_header(name: bytes, value: bytes) -> None:
        names.append(name)
        values.append(value.rstrip().decode("latin-1"))

    def restart() -> None:
        nonlocal feed
        parser = httptools.HttpRequestParser(callbacks)
        # Lets a head follow one that said "Connection: close", on another connection.
        parser.set_dangerous_leniencies(lenient_keep_alive=True)
        feed = parser.feed_data

    def parse(head: bytes) -> tuple[tuple[bytes, ...], list[str]] | None:
        nonlocal names, values
        if head.find(b"\n") < head.find(b"\r"):
            return None  # httptools would skip a bare LF, or end an HTTP/0.9 request line at it
        names, values = [], []
        ended.clear()
        try:
            feed(head)
        except httptools.HttpParserUpgrade:
            pass
        except httptools.HttpParserError:
            restart()
            return None
        if not ended:
            restart()  # it is waiting for a body
        return tuple(names), values

    ended: set[None] = set()
    callbacks = SimpleNamespace(on_header=on_header, on_message_complete=lambda: ended.add(None))
    restart()
    return parse


def h11_parser() -> HeadParser:
    import h11  # only the pools that choose it pay for its memory

    def parse(head: bytes) -> tuple[tuple[bytes, ...], list[str]] | None:
        if _LAX_SYNTAX.search(head):
            return None
        connection = h11.Connection(h11.SERVER)
        connection.receive_data(head)
        try:
            event = connection.next_event()
        except h11.RemoteProtocolError:
            return None
        if not isinstance(event, h11.Request):
            return None
        fields = event.headers.raw_items()
        if len(fields) != head.count(b"\n") - 2:
            return None  # h11 merged repeated lengths
        return tuple(name for name, _ in fields), [value.decode("latin-1") for _, value in fields]

    return parse


PARSERS = {"httptools": httptools_parser, "h11": h11_parser}
