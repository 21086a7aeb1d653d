"""Whose fault it is when bytes cannot be read or written."""


class Refusal(Exception):
    """The client sent something that will not be served. The reason is safe to show it."""

    def __init__(self, status: int, reason: str) -> None:
        super().__init__(reason)
        self.status = status


class Interjection(Exception):
    """The first `size` bytes are no request, and `reply` is all that they need."""

    def __init__(self, size: int, reply: bytes = b"") -> None:
        self.size = size
        self.reply = reply


class BadResponse(ValueError):
    """The app made a response that must not reach the wire."""


def head_too_large() -> Refusal:
    return Refusal(431, "the request head is larger than request.max_head")


def too_many_fields() -> Refusal:
    return Refusal(431, "the request has more fields than request.max_headers")


def body_too_large() -> Refusal:
    return Refusal(413, "the request body is larger than request.max_body")
