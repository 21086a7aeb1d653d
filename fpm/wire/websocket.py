"""WebSocket bytes to messages and back, on the I/O-free core of the websockets library."""

import logging
from collections.abc import Iterable
from struct import Struct

from websockets.datastructures import Headers
from websockets.extensions import Extension
from websockets.extensions.permessage_deflate import enable_server_permessage_deflate
from websockets.frames import CloseCode, Frame, Opcode, apply_mask  # type: ignore[attr-defined]
from websockets.http11 import Request as Opening
from websockets.protocol import Protocol, Side, State
from websockets.server import ServerProtocol

from fpm.wire.errors import Refusal
from fpm.wire.request import Request
from fpm.wire.response import ResponseHead, build_head

Message = str | bytes

VERSION = "13"

_WHOLE_TEXT, _WHOLE_BINARY = 0x81, 0x82  # a frame's first byte: final, and not compressed
_MASKED = 0x80
_MAX_REASON = 123

_short_header, _medium_header, _long_header = (Struct(f).pack for f in ("!BB", "!BBH", "!BBQ"))
_silent = logging.Logger("fpm.websocket", logging.CRITICAL + 1)


def asks_for_websocket(request: Request) -> bool:
    return (
        request.wire.name == "http"
        and request.method == "GET"
        and request.decoder is None
        and not request.body
        and request.has_token("upgrade", "websocket")
        and request.has_token("connection", "upgrade")
    )


class Handshake:
    """A client's opening request, checked. Raises Refusal."""

    def __init__(self, request: Request, allows_compression: bool) -> None:
        if request.version != "HTTP/1.1":
            raise Refusal(400, "a WebSocket needs HTTP/1.1, also from a proxy")
        if request.header("sec-websocket-version") != VERSION:
            raise Refusal(426, "only version 13 of WebSocket is served")
        headers = Headers({"Connection": "upgrade", "Upgrade": "websocket"})
        for name in ("sec-websocket-key", "sec-websocket-version", "sec-websocket-extensions"):
            if value := request.header(name):
                headers[name] = value.encode("ascii", "backslashreplace").decode()
        extensions = enable_server_permessage_deflate([]) if allows_compression else []
        server = ServerProtocol(extensions=extensions, logger=_silent)
        answer = server.accept(Opening("/", headers))
        if answer.status_code != 101:
            raise Refusal(400, "Sec-WebSocket-Key or Sec-WebSocket-Extensions is not valid")
        self.extensions = server.extensions
        self._fields = [(key.encode(), text.encode()) for key, text in answer.headers.raw_items()]

    def acceptance(
        self, subprotocol: str | None, headers: Iterable[tuple[bytes, bytes]]
    ) -> ResponseHead:
        fields = [*self._fields]
        if subprotocol:
            fields.append((b"Sec-WebSocket-Protocol", subprotocol.encode("latin-1")))
        # A 101 has no body, and a second Upgrade or Date would contradict the first.
        taken = {name.lower() for name, _ in fields} | {b"content-length"}
        fields += [(bytes(name), value) for name, value in headers if name.lower() not in taken]
        lines = build_head(b"200 ", fields).text.partition(b"\r\n")[2]
        text = b"101 Switching Protocols\r\nConnection: Upgrade\r\n" + lines
        return ResponseHead(101, text, 0, closes=True, has_date=True)


class Framer:
    """The frames of one open WebSocket.

    A message that is one plain frame is read and written here, which skips the library's
    generators and objects. Every other frame goes to the library, and so does every fault.
    """

    def __init__(self, extensions: list[Extension], max_message: int) -> None:
        self.is_open = True  # no close frame has been sent
        self.has_unread = False  # `next_message` may have more to give
        self.has_output = False
        # The library limits the compressed size too, which can be a little over the real one.
        slack = max_message // 64 + 64 if extensions else 0
        limit = max_message + slack if max_message else None
        self._protocol = Protocol(Side.SERVER, max_size=limit, logger=_silent)
        self._protocol.extensions = extensions
        self._compresses = bool(extensions)
        self._max_message = max_message or 1 << 63
        self._data = b""
        self._at = 0
        self._owed = 0  # bytes of a frame that the library has begun
        self._fragments: bytearray | None = None
        self._is_text = False

    def feed(self, data: bytes) -> None:
        self._data = self._data[self._at :] + data if self._data else data
        self._at = 0
        self.has_unread = True

    def next_message(self) -> Message | None:
        """One at a time, since a compressed message can grow a thousandfold."""
        data, at = self._data, self._at
        size = len(data)
        message: Message | None = None
        while message is None and at < size:
            if not self._owed:
                if size - at < 2:
                    break
                kind, second = data[at], data[at + 1]
                length, start = second & 0x7F, at + 2
                if length > 125:
                    start += 2 if length == 126 else 8
                    if start > size:
                        break
                    length = int.from_bytes(data[at + 2 : start])
                if second & _MASKED:
                    start += 4
                    end = start + length
                    is_plain = kind in (_WHOLE_TEXT, _WHOLE_BINARY) and self._fragments is None
                    if is_plain and end <= size and length <= self._max_message:
                        message = apply_mask(data[start:end], data[start - 4 : start])
                        at = end
                        if kind == _WHOLE_TEXT and (message := self._as_text(message)) is None:
                            at = size
                        continue
                self._owed = start + length - at
            piece = data[at : at + self._owed]
            self._owed -= len(piece)
            message = self._parse(piece)
            at = size if self.is_over else at + len(piece)
        if at == size:
            self._data = b""
        self._at = at
        self.has_unread = at < size and message is not None
        return message

    def _parse(self, piece: bytes) -> Message | None:
        """Give the library some or all of one frame."""
        self._protocol.receive_data(piece)
        self._note_output()
        for frame in self._protocol.events_received():
            assert isinstance(frame, Frame)
            if frame.opcode in (Opcode.TEXT, Opcode.BINARY):
                self._is_text = frame.opcode is Opcode.TEXT
                self._fragments = None if frame.fin else bytearray()
            elif frame.opcode is not Opcode.CONT:
                continue
            data = frame.data
            if self._fragments is not None:
                self._fragments += data
                data = self._fragments
            if len(data) > self._max_message:
                self.fail(CloseCode.MESSAGE_TOO_BIG, f"the limit is {self._max_message} bytes")
            elif frame.fin:
                self._fragments = None
                return self._as_text(bytes(data)) if self._is_text else bytes(data)
        return None

    def _as_text(self, data: bytes) -> str | None:
        try:
            return data.decode()
        except UnicodeDecodeError:
            self.fail(CloseCode.INVALID_DATA, "the text is not UTF-8")
            return None

    def frame(self, data: bytes, is_text: bool) -> bytes:
        if self._compresses:
            opcode = Opcode.TEXT if is_text else Opcode.BINARY
            return Frame(opcode, data).serialize(mask=False, extensions=self._protocol.extensions)
        kind, length = _WHOLE_TEXT if is_text else _WHOLE_BINARY, len(data)
        if length < 126:
            return _short_header(kind, length) + data
        if length < 1 << 16:
            return _medium_header(kind, 126, length) + data
        return _long_header(kind, 127, length) + data

    def ping(self) -> None:
        self._protocol.send_ping(b"")
        self._note_output()

    def close(self, code: int, reason: str = "") -> None:
        """Begin the closing handshake. A reason is cut to what a frame can hold."""
        self._protocol.send_close(code, reason.encode()[:_MAX_REASON].decode(errors="ignore"))
        self._note_output()

    def fail(self, code: int, reason: str) -> None:
        """Close without waiting for the client's answer."""
        self._protocol.fail(code, reason)
        self._note_output()

    def _note_output(self) -> None:
        self.is_open = self._protocol.state is State.OPEN
        self.has_output = bool(self._protocol.writes)

    def take_output(self) -> bytes:
        """The pings, pongs and close frames that are due."""
        self.has_output = False
        return b"".join(self._protocol.data_to_send())

    @property
    def is_over(self) -> bool:
        """Whether the connection should be closed, once the output has gone."""
        return self._protocol.eof_sent

    @property
    def ending(self) -> tuple[int, str]:
        """The code and reason of whichever side closed first."""
        protocol = self._protocol
        close = protocol.close_rcvd if protocol.close_rcvd_then_sent else protocol.close_sent
        return (int(close.code), close.reason) if close else (int(CloseCode.ABNORMAL_CLOSURE), "")
