"""The specimen app's servers, and a way to each by one wire protocol."""

import ast
import contextlib
import itertools
import shutil
import tempfile
import uuid
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.harness.clients import connect
from tests.harness.nginx import Nginx
from tests.harness.server import Server
from tests.harness.waiting import wait_until

WIRES = ("httptools", "h11", "fastcgi", "uwsgi")
GATEWAYS = ("wsgi", "threads", "asgi")
HTTP, CGI, WSGI = WIRES[:2], WIRES[2:], GATEWAYS[:2]


def over(wires=WIRES, gateways=GATEWAYS, fixture="pairing"):
    """Run a test on these pairings alone."""
    pairs = list(itertools.product(wires, gateways))
    return pytest.mark.parametrize(fixture, pairs, indirect=True, ids="-".join)


def act(name, /, **arguments):
    """The headers that make the specimen do this."""
    return [("X-Act", name), ("X-With", ascii(arguments))]


def answer(response):
    assert response.status == 200, response
    return ast.literal_eval(response.text)


def read_until(client, marker, data=b""):
    while marker not in data:
        more = client.socket.recv(1 << 20)
        assert more, f"the connection closed before {marker!r}, after {data[-200:]!r}"
        data += more
    return data


def read_to_end(client):
    return b"".join(iter(lambda: client.socket.recv(1 << 20), b""))


def chunked(*pieces):
    return b"".join(b"%x\r\n%b\r\n" % (len(piece), piece) for piece in (*pieces, b""))


def head(*lines, start="POST / HTTP/1.1"):
    """An HTTP head with a Host. Each line is text, or a name and a value."""
    fields = [line if isinstance(line, str) else ": ".join(line) for line in lines]
    return "\r\n".join([start, "Host: localhost", *fields, "", ""]).encode("latin-1")


@dataclass
class Pairing:
    server: Server
    gateway: str
    protocol: str
    address: str

    def connect(self):
        return connect(self.address, self.protocol)

    def request(self, *arguments, **options):
        with self.connect() as client:
            return client.request(*arguments, **options)

    def send_raw(self, data):
        with self.connect() as client:
            client.socket.sendall(data)
            return client.receive()

    def sees(self, *arguments, **options):
        return answer(self.request(*arguments, **options))

    def do(self, name, /, method="GET", **arguments):
        return self.request(method, headers=act(name, **arguments))

    def file(self, content=None):
        """A new name in the app's folder."""
        path = self.server.folder / uuid.uuid4().hex[:12]
        if content is not None:
            path.write_bytes(content)
        return path

    @contextlib.contextmanager
    def logging(self, text):
        """Require one more line with this text in the log."""
        before = self.server.log.count(text)
        yield
        wait_until(lambda: self.server.log.count(text) > before, f"{text!r} in the log")

    @contextlib.contextmanager
    def logging_no_failure(self):
        start = len(self.settled_log())
        yield
        assert "Traceback" not in self.settled_log()[start:].partition("/fence-")[0]

    def settled_log(self):
        """The log, once all that the worker has reported so far is in it."""
        fence = f"/fence-{uuid.uuid4().hex}"
        self.request("GET", fence, headers=act("fail"))
        self.server.wait_for_log(f"(?s){fence}.*RuntimeError: the app's secret")
        return self.server.log


def notes_in(path, count=1):
    def lines():
        found = path.read_text().split("\n")[:-1] if path.exists() else []
        return found if len(found) >= count else None

    return wait_until(lines, f"{count} note(s) from the app")


def start_specimen(start, gateway, parser="httptools", **directives):
    """One worker, which listens on TCP for HTTP, FastCGI and uwsgi, and on a unix socket."""
    listeners = [f"--listen={each}://127.0.0.1:0" for each in ("http", "fastcgi", "uwsgi")]
    return start(
        f"tests.apps.specimen:{'asgi' if gateway == 'asgi' else 'wsgi'}",
        *("--workers", 1, "--threads", 3 if gateway == "threads" else 1, *listeners),
        listen="unix",
        http__parser=parser,
        **directives,
    )


def pair(server, wire, gateway):
    protocol = "http" if wire in HTTP else wire
    address = server.addresses()[1 + ("http", *CGI).index(protocol)]
    return Pairing(server, gateway, protocol, address)


class Fleet(contextlib.ExitStack):
    """Servers and proxies, each started when a test first needs it and then shared."""

    def __init__(self):
        super().__init__()
        self.folder = Path(tempfile.mkdtemp(prefix="fpm-"))
        self.folder.chmod(0o755)
        self.callback(shutil.rmtree, self.folder)
        self._started = {}

    def pairing(self, wire, gateway, **directives):
        parser = "h11" if wire == "h11" else "httptools"
        key = (gateway, parser, repr(directives))
        if key not in self._started:
            self._started[key] = start_specimen(self._serve, gateway, parser, **directives)
        return pair(self._started[key], wire, gateway)

    def twin(self, pairing, **directives):
        """The same protocol and gateway, on a server with other settings."""
        wire = pairing.protocol.replace("http", "httptools")
        return self.pairing(wire, pairing.gateway, **directives)

    def behind_nginx(self, pairing, **options):
        key = (pairing.address, repr(options))
        if key not in self._started:
            self._started[key] = Nginx(self.folder, pairing.address, pairing.protocol, **options)
            self.callback(self._started[key].finish)
        return Pairing(pairing.server, pairing.gateway, "http", self._started[key].address)

    def _serve(self, *arguments, **options):
        server = Server(self.folder, *arguments, **options)
        server.allows_tracebacks = True
        self.callback(self._finish, server)
        return server.wait_until_ready()

    @staticmethod
    def _finish(server):
        try:
            assert server.status()["crashes_total"] == 0
        finally:
            server.finish()
