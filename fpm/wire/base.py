"""What each wire protocol provides. One instance serves all of a process's connections."""

import sys
from abc import ABC, abstractmethod
from typing import ClassVar

from fpm.config.listen import Protocol
from fpm.config.settings import PoolSettings
from fpm.wire.request import Origin, Request
from fpm.wire.response import UNKNOWN_LENGTH, ResponseHead

Buffer = bytes | memoryview

SMALL_BODY = 32 * 1024  # up to here, copying a body is cheaper than writing it in parts


class Wire(ABC):
    name: ClassVar[Protocol]
    sends_files: ClassVar[bool] = True  # a body of known length goes on the wire as it is

    def __init__(self, settings: PoolSettings) -> None:
        self.max_head = settings.request_max_head or sys.maxsize
        self.max_fields = settings.request_max_headers or sys.maxsize
        self.max_body = settings.request_max_body or sys.maxsize
        self.root_path = settings.root_path.encode().decode("latin-1")

    @abstractmethod
    def parse(self, data: bytes, origin: Origin, seen: int = 0) -> Request | None:
        """The request at the start of `data`, or None until its head is whole.

        An earlier call has had the first `seen` bytes. Raises Refusal or Interjection.
        """

    @abstractmethod
    def message(self, request: Request, head: ResponseHead, body: bytes) -> bytes:
        """A whole response with a small body. It may turn `request.keep_alive` off."""

    def opening(self, request: Request, head: ResponseHead) -> list[Buffer]:
        """The start of a response whose body follows. It may turn `request.keep_alive` off."""
        return [self.message(request, head, b"")]

    def frame(self, request: Request, head: ResponseHead, data: bytes) -> list[Buffer]:
        return [data]

    def closing(self, request: Request, head: ResponseHead) -> list[Buffer]:
        return []

    def breaking_off(self, request: Request, head: ResponseHead) -> bytes | None:
        """What to send before closing so that the body looks cut. None if only a reset does."""
        return None if head.length == UNKNOWN_LENGTH else b""

    @abstractmethod
    def last_message(self, data: bytes, head: ResponseHead, body: bytes) -> bytes:
        """A closing response to whatever `data` begins, for when there is no Request."""
