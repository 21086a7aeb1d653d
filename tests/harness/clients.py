"""Plain clients for each wire protocol, with one interface and no retries."""

import socket
import struct
from dataclasses import dataclass
from urllib.parse import unquote

import h11

from tests.harness.waiting import PATIENCE


class CutResponse(Exception):
    """The response was missing, or did not end as a whole one does."""


@dataclass
class Response:
    status: int
    headers: list[tuple[str, str]]  # names in lower case
    body: bytes

    def header(self, name):
        return next((value for key, value in self.headers if key == name), None)

    @property
    def text(self):
        return self.body.decode()


def open_socket(address):
    if address.startswith("unix:"):
        sock, target = socket.socket(socket.AF_UNIX), address.removeprefix("unix:")
    else:
        host, _, port = address.rpartition(":")
        sock, target = socket.socket(), (host, int(port))
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    try:
        sock.settimeout(PATIENCE)
        sock.connect(target)
    except OSError:
        sock.close()
        raise
    return sock


class Client:
    def __init__(self, address):
        self.socket = open_socket(address)
        self.is_reusable = True
        self._method = "GET"

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        self.socket.close()

    def send(self, method="GET", target="/", body=b"", headers=(), **options):
        self._method = method
        self.socket.sendall(self.encode(method, target, body, headers, **options))

    def request(self, *arguments, **options):
        self.send(*arguments, **options)
        return self.receive()

    def get(self, target="/", **options):
        return self.request("GET", target, **options)


class HttpClient(Client):
    unread = b""

    @staticmethod
    def encode(method="GET", target="/", body=b"", headers=()):
        fields = [*(headers.items() if isinstance(headers, dict) else headers)]
        if not any(name.lower() == "host" for name, _ in fields):
            fields.insert(0, ("Host", "localhost"))
        if body or method == "POST":
            fields.append(("Content-Length", len(body)))
        lines = "".join(f"{name}: {value}\r\n" for name, value in fields)
        return f"{method} {target} HTTP/1.1\r\n{lines}\r\n".encode("latin-1") + body

    def receive(self):
        """The next final response, as h11 reads it."""
        parser = h11.Connection(h11.CLIENT)
        parser.send(h11.Request(method=self._method, target="/", headers=[("Host", "localhost")]))
        parser.send(h11.EndOfMessage())
        if self.unread:
            parser.receive_data(self.unread)
        pieces = []
        try:
            while not isinstance(event := parser.next_event(), h11.EndOfMessage):
                if event is h11.NEED_DATA:
                    parser.receive_data(self.socket.recv(1 << 20))
                elif isinstance(event, h11.Response):
                    head = event
                elif isinstance(event, h11.Data):
                    pieces.append(event.data)
        except (h11.RemoteProtocolError, ConnectionResetError) as error:
            raise CutResponse(error) from None
        self.unread = parser.trailing_data[0]
        self.is_reusable = parser.their_state is h11.DONE
        headers = [(name.decode(), value.decode("latin-1")) for name, value in head.headers]
        return Response(head.status_code, headers, b"".join(pieces))


def cgi_variables(method, target, body, headers, variables):
    """What nginx sends with its stock fastcgi_params. A variable set to None is left out."""
    path, _, query = target.partition("?")
    path = unquote(path, "latin-1")
    stock = {
        "QUERY_STRING": query,
        "REQUEST_METHOD": method,
        "CONTENT_TYPE": "",
        "CONTENT_LENGTH": str(len(body)) if body else "",
        "SCRIPT_NAME": path,
        "REQUEST_URI": target,
        "DOCUMENT_URI": path,
        "SERVER_PROTOCOL": "HTTP/1.1",
        "REMOTE_ADDR": "127.0.0.1",
        "REMOTE_PORT": "50000",
        "SERVER_PORT": "80",
        "SERVER_NAME": "localhost",
        "HTTP_HOST": "localhost",
    }
    for name, value in headers.items() if isinstance(headers, dict) else headers:
        key = name.upper().replace("-", "_")
        stock[key if key in ("CONTENT_TYPE", "CONTENT_LENGTH") else f"HTTP_{key}"] = str(value)
    merged = (stock | (variables or {})).items()
    return [(k.encode("latin-1"), v.encode("latin-1")) for k, v in merged if v is not None]


def fastcgi_record(kind, content=b"", request_id=1):
    return struct.pack("!BBHHBx", 1, kind, request_id, len(content), 0) + content


def _fastcgi_stream(kind, data):
    pieces = [data[at : at + 0xFFFF] for at in range(0, len(data), 0xFFFF)]
    return b"".join(fastcgi_record(kind, piece) for piece in [*pieces, b""])


def _fastcgi_size(text):
    return bytes([len(text)]) if len(text) < 128 else struct.pack("!I", len(text) | 1 << 31)


class FastCgiClient(Client):
    unread = b""

    @staticmethod
    def encode(method="GET", target="/", body=b"", headers=(), variables=None, keep=True):
        pairs = cgi_variables(method, target, body, headers, variables)
        block = b"".join(_fastcgi_size(k) + _fastcgi_size(v) + k + v for k, v in pairs)
        begin = fastcgi_record(1, struct.pack("!HB5x", 1, keep))
        return begin + _fastcgi_stream(4, block) + _fastcgi_stream(5, body)

    def _read(self, size):
        while len(self.unread) < size:
            try:
                data = self.socket.recv(1 << 17)
            except ConnectionResetError as error:
                raise CutResponse(error) from None
            if not data:
                raise CutResponse("the connection closed")
            self.unread += data
        taken, self.unread = self.unread[:size], self.unread[size:]
        return taken

    def receive_record(self):
        version, kind, _, size, padding = struct.unpack("!BBHHBx", self._read(8))
        if version != 1:
            raise CutResponse("an invalid record")
        return kind, self._read(size + padding)[:size]

    def receive(self):
        pieces = []
        while (record := self.receive_record())[0] != 3:
            if record[0] == 6:
                pieces.append(record[1])
        self.is_reusable = not self.unread  # as nginx decides it
        head, _, body = b"".join(pieces).partition(b"\r\n\r\n")
        fields = [line.partition(": ") for line in head.decode("latin-1").split("\r\n")]
        headers = [(name.lower(), value) for name, _, value in fields]
        status = int(dict(headers).get("status", "200")[:3])
        return Response(status, [field for field in headers if field[0] != "status"], body)


class UwsgiClient(HttpClient):
    @staticmethod
    def encode(method="GET", target="/", body=b"", headers=(), variables=None):
        path = unquote(target.partition("?")[0], "latin-1")
        variables = {
            "SCRIPT_NAME": None,
            "DOCUMENT_URI": None,
            "PATH_INFO": path,
            **(variables or {}),
        }
        pairs = cgi_variables(method, target, body, headers, variables)
        block = b"".join(struct.pack("<H", len(text)) + text for pair in pairs for text in pair)
        return struct.pack("<BHB", 0, len(block), 0) + block + body

    def receive(self):
        response = super().receive()
        self.is_reusable = False
        return response


CLIENTS = {"http": HttpClient, "fastcgi": FastCgiClient, "uwsgi": UwsgiClient}


def connect(address, protocol="http"):
    return CLIENTS[protocol](address)
