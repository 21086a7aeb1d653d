"""One request does no harm to the next, or to those that were ready at the same moment."""

import contextlib
import os
import signal
import threading

import psutil
import pytest

from tests.harness.waiting import wait_until

APP = """
import time
from tests.apps.puppet import FOLDER, wsgi

class Lingering(list):
    def close(self):
        while not (FOLDER / "go").exists():
            time.sleep(0.01)

def pieces():
    yield from [b"a"] * 50
    Lingering().close()
    yield b"b"

def application(environ, start_response):
    body = wsgi(environ, start_response)
    match environ["PATH_INFO"]:
        case "/lingering":
            return Lingering(body)
        case "/pieces":
            return pieces()
    return body
"""


@pytest.fixture
def start(serve, folder, cleanup):
    (folder / "app.py").write_text(APP)

    def start(*options):
        server = serve("app", "--workers", 1, *options)
        cleanup.callback((folder / "go").touch)
        return server

    return start


@contextlib.contextmanager
def paused(server):
    [pid] = server.workers()
    os.kill(pid, signal.SIGSTOP)
    try:
        wait_until(lambda: psutil.Process(pid).status() == psutil.STATUS_STOPPED)
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


@pytest.mark.parametrize(("first", "second"), [("/", "/?hold=go"), ("/lingering", "/")])
def test_a_finished_response_does_not_wait_for_slow_work_in_its_batch(start, folder, first, second):
    server = start()
    with server.connect() as one, server.connect() as other:
        for client in (one, other, one, other):
            client.get()
        with paused(server):
            one.send("GET", first)
            other.send("GET", second)

        assert one.receive().status == 200
        (folder / "go").touch()
        assert other.receive().status == 200


@pytest.mark.parametrize("threads", [1, 4])
def test_a_burst_of_pieces_arrives_while_the_app_pauses(start, threads):
    with start("--threads", threads).connect() as client:
        client.send("GET", "/pieces")
        received = b""
        while received.count(b"1\r\na\r\n") < 50:
            received += client.socket.recv(65536)

        assert b"1\r\nb\r\n" not in received


@pytest.mark.parametrize(("threads", "first"), [(1, "/?sleep=0.1"), (4, "/lingering")])
def test_a_large_post_can_follow_a_request_that_is_still_running(start, folder, threads, first):
    body = bytes(1 << 20)
    with start("--threads", threads).connect() as client:
        client.get()
        data = client.encode("GET", first) + client.encode("POST", "/", body)
        sender = threading.Thread(target=client.socket.sendall, args=[data])
        sender.start()

        assert client.receive().status == 200
        (folder / "go").touch()
        assert client.receive().body == body
        sender.join()


@pytest.mark.parametrize(
    "head", [b"GET  /\n\r\nxx\r\n\r\n", b"GET /\nX:a HTTP/1.1\r\nHost: a\r\n\r\n"]
)
def test_a_bare_lf_in_a_request_line_is_refused_and_harms_no_other(start, head):
    server = start()
    with server.connect() as client:
        client.socket.sendall(head)
        assert client.receive().status == 400

    assert server.request("POST", "/", bytes(1000)).status == 200
    assert server.get().status == 200


@pytest.mark.parametrize("size", [10, 50_000])
def test_a_post_that_came_whole_moves_to_a_free_worker_with_its_body(serve, folder, size):
    server = serve("tests.apps.puppet:wsgi", "--workers", 1, listen="unix")
    with server.connect() as slow, server.connect() as other:
        busy = other.get().header("x-pid")
        slow.send("GET", "/?hold=go")
        wait_until((folder / "go.held").exists)
        other.send("POST", "/", b"x" * size)
        server.admin.order("/admin/scale", workers=2)

        response = other.receive()

        assert response.body == b"x" * size
        assert response.header("x-pid") != busy
        (folder / "go").touch()
