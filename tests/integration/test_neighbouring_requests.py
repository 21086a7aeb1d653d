"""One request does no harm to the next, or to those that were ready at the same moment."""

import contextlib
import os
import signal
import socket
import threading

import psutil
import pytest

from tests.harness.waiting import wait_until

APP = """
import ctypes, time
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
        case "/deaf":
            ctypes.PyDLL(None).usleep(600_000)  # with the GIL held
            Lingering().close()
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


def connect_many(server, count, cleanup):
    clients = [cleanup.enter_context(server.connect()) for _ in range(count)]
    for client in clients * 2:
        client.get()
    return clients


def test_nor_does_it_wait_for_threads_that_all_turn_slow(start, cleanup):
    server = start("--threads", 2)
    fast, *slow = connect_many(server, 5, cleanup)
    with paused(server):
        fast.send("GET", "/")
        for client in slow:
            client.send("GET", "/?hold=go")

    assert fast.receive().status == 200


def test_requests_that_were_read_with_a_slow_one_move_to_a_free_worker(start, cleanup):
    server = start()
    *others, slow = connect_many(server, 4, cleanup)
    with paused(server):
        slow.send("GET", "/?hold=go")
        for number, client in enumerate(others):
            client.send("POST", "/", b"%d" % number)
    server.admin.order("/admin/scale", workers=2)

    assert [client.receive().body for client in others] == [b"0", b"1", b"2"]


def test_a_timeout_in_the_middle_of_a_batch_is_answered(start, cleanup):
    server = start("-o", "request_terminate_timeout=500ms")
    deaf, fast = connect_many(server, 2, cleanup)
    with paused(server):
        fast.send("GET", "/")
        deaf.send("GET", "/deaf")

    assert (fast.receive().status, deaf.receive().status) == (200, 504)


def test_a_backlog_of_closing_requests_does_not_fill_max_connections(start, cleanup):
    server = start("-o", "max_connections=3")
    [kept] = connect_many(server, 1, cleanup)
    with paused(server):
        clients = [cleanup.enter_context(server.connect()) for _ in range(12)]
        for client in clients:
            client.send("GET", "/", headers=[("Connection", "close")])
        wait_until(lambda: server.status()["queue_depth"] == 12)
        kept.send("GET", "/")

    assert {client.receive().status for client in (*clients, kept)} == {200}


@pytest.mark.parametrize(("gateway", "threads"), [("wsgi", 1), ("wsgi", 2), ("asgi", 1)])
def test_each_response_of_a_batch_is_counted_once_and_its_connection_goes_on(
    serve, cleanup, gateway, threads
):
    server = serve(f"tests.apps.puppet:{gateway}", "--workers", 1, threads=threads)
    closing, pipelining, half_closed, kept = connect_many(server, 4, cleanup)
    with paused(server):
        closing.send("POST", "/", b"a", [("Connection", "close")])
        pipelining.socket.sendall(b"".join(pipelining.encode("POST", "/", b) for b in (b"b", b"c")))
        half_closed.send("POST", "/", b"d")
        half_closed.socket.shutdown(socket.SHUT_WR)
        kept.send("POST", "/", b"e")

    readers = (closing, pipelining, pipelining, half_closed, kept)
    assert b"".join(client.receive().body for client in readers) == b"abcde"
    assert closing.socket.recv(1) == half_closed.socket.recv(1) == b""
    assert kept.get().status == 200
    wait_until(lambda: server.status()["requests_total"] == 8 + 6, "an exact total")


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
