"""Clients for the app in tests/apps/sockets.py: a well-behaved one, and one that is all manual."""

import json
import uuid

import pytest
from websockets.exceptions import ConnectionClosed
from websockets.frames import Close, Frame, Opcode
from websockets.sync.client import connect

from tests.harness.clients import HttpClient, open_socket
from tests.harness.waiting import PATIENCE, wait_until

APP = "tests.apps.sockets:app"
HANDSHAKE = {
    "Connection": "keep-alive, Upgrade",
    "Upgrade": "WebSocket",
    "Sec-WebSocket-Version": "13",
    "Sec-WebSocket-Key": "dGhlIHNhbXBsZSBub25jZQ==",
}


def websocket(server, target, **options):
    sock = open_socket(server.address)
    sock.settimeout(None)
    options = {"open_timeout": PATIENCE, "max_size": None, "ping_interval": None, **options}
    return connect(f"ws://localhost{target}", sock=sock, **options)


def ask(client, message):
    client.send(message)
    return client.recv(PATIENCE)


def closing_of(client):
    """The code and reason of the server's close frame, after any messages."""
    with pytest.raises(ConnectionClosed) as closed:
        while True:
            client.recv(PATIENCE)
    close = closed.value.rcvd
    return (close.code, close.reason) if close else (1006, "")


class Notes:
    """What the app wrote down. In a query, it formats as the argument that names its file."""

    def __init__(self, server):
        self._path = server.folder / uuid.uuid4().hex

    def __str__(self):
        return f"note={self._path.name}"

    def read(self):
        lines = self._path.read_text().split("\n")[:-1] if self._path.exists() else []
        return [json.loads(line) for line in lines]

    def wait_for(self, count):
        wait_until(lambda: len(self.read()) >= count, f"{count} note(s)")
        return self.read()

    def ending(self):
        """The app's disconnect, after which it must have been unable to send."""
        wait_until(lambda: self.read()[-1:] == ["OSError"], "the app's disconnect")
        kind, code, reason = self.read()[-2]
        assert kind == "websocket.disconnect"
        return code, reason


def frame(opcode, data=b"", fin=True):
    return Frame(opcode, data, fin).serialize(mask=True)


class RawSocket(HttpClient):
    """It reads and answers nothing unless it is told to."""

    def __init__(self, server, target, early=b"", waits=True):
        super().__init__(server.address)
        self.socket.sendall(self.encode("GET", target, headers=HANDSHAKE) + early)
        self._file = self.socket.makefile("rb")
        if waits:
            self.read_acceptance()

    def close(self):
        self._file.close()
        super().close()

    def read_acceptance(self):
        head = b"".join(iter(self._file.readline, b"\r\n"))
        assert head.startswith(b"HTTP/1.1 101 ")
        assert b"Sec-WebSocket-Accept: s3pPLMBiTxaQ9kYGzzhZRbK+xOo=\r\n" in head

    def read_frame(self):
        first, length = self._file.read(2)
        if length > 125:
            length = int.from_bytes(self._file.read(2 if length == 126 else 8))
        return Opcode(first & 0x0F), self._file.read(length)

    def read_close_code(self):
        """Skip to the close frame, which must be the last thing that the server sends."""
        while (found := self.read_frame())[0] is not Opcode.CLOSE:
            pass
        assert self._file.read() == b""
        return Close.parse(found[1]).code

    def send_until_blocked(self, data, most):
        """How many whole copies went, and what is left of the next."""
        self.socket.settimeout(0.5)
        count, rest = 0, data
        try:
            while count < most:
                if not (rest := rest[self.socket.send(rest) :]):
                    count, rest = count + 1, data
        except TimeoutError:
            pass
        self.socket.settimeout(PATIENCE)
        return count, rest
