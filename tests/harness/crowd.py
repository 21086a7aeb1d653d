"""Clients that keep a pool busy, and the pools and routes to try them on."""

import contextlib
import os
import select
import uuid

import pytest

from tests.harness.clients import connect
from tests.harness.waiting import wait_until


def pool_of(kind, places, workers=None):
    """Arguments of Server for a pool of the stuck app that runs `places` requests at once."""
    workers = workers or (places if kind == "sync" else max(places // 2, 1))
    app = f"tests.apps.stuck:{'asgi' if kind == 'asgi' else 'wsgi'}"
    directive = "max_concurrency" if kind == "asgi" else "threads"
    return app, "--workers", workers, "-o", f"{directive}={places // workers}"


class StuckRequest:
    def __init__(self, client, folder, by=None, action="stick"):
        self.client = client
        self.name = uuid.uuid4().hex[:8]
        self.target = f"/stuck?{action}={self.name}" + (f"&by={by}" if by else "")
        self._release = folder / self.name
        self._mark = folder / f"{self.name}.held"
        self._fifo = folder / f"{self.name}.fifo"
        self._writer = None
        os.mkfifo(self._fifo)
        client.send("GET", self.target)

    @property
    def pid(self):
        """Of its worker, or 0 until the app has it."""
        return int(self._mark.read_text() or 0) if self._mark.exists() else 0

    def wait_until_running(self):
        wait_until(lambda: self.pid, f"the app to get {self.target}")
        return self

    def release(self):
        self._release.touch()
        self._writer = self._writer or os.open(self._fifo, os.O_RDWR)

    def finish(self):
        self.release()
        return self.client.receive()

    def close(self):
        self.release()
        os.close(self._writer)


class Crowd:
    """Its connections close, and its requests are let go, before the server stops."""

    def __init__(self, server, cleanup, address=None, protocol="http"):
        self.server = server
        self._cleanup = cleanup
        self._address, self._protocol = address or server.address, protocol

    def connect(self):
        return self._cleanup.enter_context(connect(self._address, self._protocol))

    def kept(self):
        """A connection that some worker has already served."""
        client = self.connect()
        assert client.get().status == 200
        return client

    def send_stuck(self, by=None, client=None, **options):
        request = StuckRequest(client or self.connect(), self.server.folder, by, **options)
        return self._cleanup.enter_context(contextlib.closing(request))

    def stick(self, *arguments, **options):
        return self.send_stuck(*arguments, **options).wait_until_running()

    def post(self, number, client=None):
        client = client or self.connect()
        client.send("POST", "/count", b"%d" % number)
        return client

    def enqueue(self, number, client=None):
        depth = self.server.status()["queue_depth"]
        client = self.post(number, client)
        self.wait_for_depth(depth + 1)
        return client

    def wait_for_depth(self, depth):
        wait_until(lambda: self.server.status()["queue_depth"] == depth, f"{depth} in the queue")

    def runs(self):
        """The numbers that the app has run, in order."""
        path = self.server.folder / "runs"
        return [*map(int, path.read_text().split())] if path.exists() else []


@pytest.fixture(name="gather")
def gather_fixture(serve, nginx, cleanup):
    """Start a server and return its Crowd. A route is like "tcp-http" or "unix-fastcgi-nginx"."""

    def start(route, *arguments, **directives):
        listen, protocol, *proxy = route.split("-")
        server = serve(*arguments, listen=listen, listen__protocol=protocol, **directives)
        if proxy:
            return Crowd(server, cleanup, nginx(server.address, protocol).address)
        return Crowd(server, cleanup, protocol=protocol)

    return start


def answered(clients):
    poller = select.poll()
    for client in clients:
        poller.register(client.socket, select.POLLIN)
    ready = dict(poller.poll(0))
    return [client for client in clients if client.socket.fileno() in ready]
