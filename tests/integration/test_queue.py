import json
import os
import resource
import signal
import socket
import time

import pytest

from fpm.ipc.handoff import PATIENCE as HALF_CLOSE_PATIENCE
from fpm.master.feed import Feed
from tests.harness.crowd import answered, gather_fixture, pool_of  # noqa: F401
from tests.harness.waiting import wait_until

PAIRINGS = [
    ("sync", "tcp-http"),
    ("sync", "unix-fastcgi-nginx"),
    ("threads", "unix-http-nginx"),
    ("threads", "tcp-fastcgi"),
    ("asgi", "unix-http"),
    ("asgi", "tcp-fastcgi-nginx"),
    ("sync", "unix-uwsgi"),
    ("threads", "tcp-uwsgi-nginx"),
]


def fill_one_worker(gather, kind, route, kept=0, **directives):
    """Return the crowd, the requests that fill the worker, and connections that it holds."""
    places = 1 if kind == "sync" else 2
    crowd = gather(route, *pool_of(kind, places), **directives)
    open_one = crowd.connect if route.endswith("uwsgi") else crowd.kept
    clients = [open_one() for _ in range(kept)]
    return crowd, [crowd.stick() for _ in range(places)], clients


@pytest.mark.parametrize(("kind", "route"), PAIRINGS)
def test_arrivals_beyond_the_capacity_get_503_at_once(gather, kind, route):
    crowd, stuck, kept = fill_one_worker(gather, kind, route, kept=5, queue__capacity=2)

    clients = [crowd.post(n, kept[n // 2] if n % 2 else None) for n in range(10)]

    wait_until(lambda: len(answered(clients)) >= 8, "8 refusals")
    refused = answered(clients)
    for client in refused:
        response = client.receive()
        assert (response.status, response.header("retry-after")) == (503, "1")
    status = crowd.server.status()
    assert (status["queue_depth"], status["queue_rejected_total"]) == (2, 8)
    assert [request.finish().status for request in stuck] == [200] * len(stuck)
    waiting = [number for number, client in enumerate(clients) if client not in refused]
    assert [clients[number].receive().status for number in waiting] == [200, 200]
    assert sorted(crowd.runs()) == waiting
    assert len(crowd.server.events("overload")) == 1


@pytest.mark.parametrize("app", ["wsgi --threads 16", "asgi"])
def test_arrivals_that_a_worker_has_room_for_are_not_refused(gather, app):
    arguments = f"tests.apps.stuck:{app} --workers 1".split()
    crowd = gather("tcp-http", *arguments, queue__capacity=2, ping__path="/ping")
    [worker] = crowd.server.workers()

    os.kill(worker, signal.SIGSTOP)  # as when it has to wait for a CPU
    try:
        clients = [crowd.post(number) for number in range(10)]
        assert crowd.connect().get("/ping").status == 200
    finally:
        os.kill(worker, signal.SIGCONT)

    assert {client.receive().status for client in clients} == {200}


@pytest.mark.parametrize(("kind", "route"), PAIRINGS[1:5] + PAIRINGS[7:])
def test_a_wait_beyond_the_timeout_gets_504(gather, kind, route):
    crowd, stuck, [kept] = fill_one_worker(gather, kind, route, kept=1, queue__timeout="300ms")

    began = time.monotonic()
    clients = [crowd.post(1), crowd.post(2, kept)]

    assert [client.receive().status for client in clients] == [504, 504]
    assert time.monotonic() - began > 0.25
    status = crowd.server.status()
    assert (status["queue_depth"], status["queue_timeouts_total"]) == (0, 2)
    assert status["queue_wait_p50"] > 0.25
    assert [request.finish().status for request in stuck] == [200] * len(stuck)
    assert crowd.connect().get().status == 200
    assert crowd.runs() == []


@pytest.mark.parametrize(("kind", "route"), PAIRINGS[:6])
def test_waiting_requests_run_in_order_less_those_whose_clients_left(gather, kind, route):
    crowd, stuck, kept = fill_one_worker(gather, kind, route, kept=4)
    clients = [crowd.enqueue(n, kept[n // 2] if n % 2 else None) for n in range(8)]

    for number in (0, 3, 4, 7):
        clients[number].close()
    crowd.wait_for_depth(4)
    assert stuck[0].finish().status == 200

    assert [clients[number].receive().body for number in (1, 2, 5, 6)] == [b"1", b"2", b"5", b"6"]
    assert crowd.runs() == [1, 2, 5, 6]
    assert crowd.server.status()["queue_waits_total"] >= 4


@pytest.mark.parametrize("route", ["tcp-http", "unix-fastcgi"])
def test_a_long_queue_keeps_its_order_and_drops_clients_that_leave_at_the_last(gather, route):
    crowd, [stuck], _ = fill_one_worker(gather, "sync", route)
    clients = [crowd.post(number) for number in range(200)]
    crowd.wait_for_depth(200)
    time.sleep(HALF_CLOSE_PATIENCE)  # sooner, an end of file on TCP counts as a half-close

    for client in clients[::2]:
        client.close()
    stuck.finish()

    assert {client.receive().status for client in clients[1::2]} == {200}
    runs = crowd.runs()
    assert sorted(runs) == [*range(1, 200, 2)]
    # A worker may take from the feed while the master is sending it round.
    assert all(abs(number - 2 * turn) <= Feed.capacity for turn, number in enumerate(runs))


@pytest.mark.parametrize(
    ("kind", "route"), [("sync", "tcp-http"), ("threads", "unix-fastcgi"), ("asgi", "tcp-http")]
)
def test_a_client_that_half_closes_is_answered_when_a_worker_is_free(gather, kind, route):
    crowd = gather(route, *pool_of(kind, 2))
    crowd.stick()

    for number in range(6):
        client = crowd.post(number, crowd.kept() if number % 2 else None)
        client.socket.shutdown(socket.SHUT_WR)
        assert client.receive().body == b"%d" % number


@pytest.mark.parametrize(("kind", "route"), PAIRINGS[:3] + PAIRINGS[5:7])
def test_status_and_ping_answer_while_all_are_stuck_and_the_queue_is_full(gather, kind, route):
    pages = {"pm__status_path": "/status", "ping__path": "/ping"}
    crowd = gather(route, *pool_of(kind, 4), queue__capacity=3, **pages)
    kept = crowd.connect() if route.endswith("uwsgi") else crowd.kept()
    stuck = [crowd.stick() for _ in range(4)]
    waiting = [crowd.enqueue(number) for number in range(3)]

    assert kept.get("/ping").text == crowd.connect().get("/ping").text == "pong"
    page = json.loads(crowd.connect().get("/status?json").text)

    status = crowd.server.status()
    assert (page["active processes"], page["listen queue"]) == (len(status["workers"]), 3)
    assert sum(worker["inflight_requests"] for worker in status["workers"]) == 4
    assert (status["idle"], status["queue_depth"], status["utilisation"]) == (0, 3, 1)
    assert {request.finish().status for request in stuck} == {200}
    assert {client.receive().status for client in waiting} == {200}


@pytest.mark.parametrize("route", ["tcp-http", "unix-http-nginx", "unix-fastcgi-nginx"])
def test_large_bodies_wait_whole_and_are_refused_cleanly(gather, route):
    crowd, [stuck], kept = fill_one_worker(gather, "sync", route, kept=2, queue__capacity=1)
    body = bytes(range(256)) * 4096

    kept[0].send("POST", "/", body)
    crowd.wait_for_depth(1)

    assert kept[1].request("POST", "/", body).status == 503
    assert crowd.connect().request("POST", "/", body * 8).status == 503
    stuck.finish()
    assert kept[0].receive().body == body


def test_a_master_short_of_descriptors_refuses_cleanly_and_recovers(gather):
    crowd, [stuck], _ = fill_one_worker(
        gather,
        "sync",
        "tcp-http",
        popen={"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))},
    )

    clients = []
    for number in range(400):
        clients.append(crowd.connect())
        clients[-1].send("POST", "/count", b"%d" % number, {"Connection": "close"})

    assert "file descriptors" in clients[-1].receive().text
    stuck.finish()
    statuses = [client.receive().status for client in clients[:-1]]
    assert set(statuses) == {200, 503}
    assert sorted(crowd.runs()) == [n for n, status in enumerate(statuses) if status == 200]
    assert "Too many open files" not in crowd.server.log
    assert crowd.connect().get().status == 200


def test_a_head_in_parts_after_a_proxy_header_is_gathered_or_timed_out(gather):
    settings = {"listen__proxy_protocol": "yes", "request__read_timeout": "2s"}
    crowd = gather("tcp-http", *pool_of("sync", 1), ping__path="/ping", **settings)
    first = crowd.connect()
    header = b"PROXY TCP4 127.0.0.2 127.0.0.1 50000 80\r\n"
    first.socket.sendall(header)
    stuck = crowd.stick(client=first)
    silent, stalled, slow, pinger = clients = [crowd.connect() for _ in range(4)]
    message = slow.encode("POST", "/count", b"7")
    for client, part in zip(clients, [b"", message[:9], message[:9], b""], strict=True):
        client.socket.sendall(header + part)
    assert pinger.get("/ping").status == 200

    slow.socket.sendall(message[9:])

    assert stalled.receive().status == 408
    assert silent.socket.recv(1) == b""
    assert crowd.server.status()["queue_depth"] == 1
    stuck.finish()
    assert slow.receive().body == b"7"


@pytest.mark.parametrize(
    ("kind", "route"),
    [("sync", "tcp-http"), ("threads", "unix-fastcgi-nginx"), ("asgi", "unix-http")],
)
def test_a_burst_of_2000_is_served_whole(gather, kind, route):
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    crowd = gather(route, *pool_of(kind, 4))
    stuck = [crowd.stick() for _ in range(4)]

    clients = [crowd.post(number) for number in range(2000)]
    crowd.wait_for_depth(2000)
    for request in stuck:
        request.release()

    assert [int(client.receive().body) for client in clients] == [*range(2000)]
    assert sorted(crowd.runs()) == [*range(2000)]


@pytest.mark.parametrize(
    ("kind", "route"),
    [("sync", "unix-fastcgi-nginx"), ("threads", "tcp-http"), ("asgi", "unix-http-nginx")],
)
def test_a_reload_and_recycles_under_overload_lose_nothing_that_was_queued(gather, kind, route):
    crowd = gather(route, *pool_of(kind, 2), pm__max_requests=20)
    server = crowd.server
    clients = [crowd.kept() if number % 4 else crowd.connect() for number in range(16)]
    clients += [crowd.connect() for _ in range(184)]
    stuck = [crowd.stick() for _ in range(2)]
    for number, client in enumerate(clients):
        client.send("POST", "/count?sleep=0.01", b"%d" % number)
    crowd.wait_for_depth(200)

    server.signal(signal.SIGHUP)
    server.wait_for_events("drain")
    for request in stuck:
        request.release()

    responses = [client.receive() for client in clients]
    assert [int(response.body) for response in responses] == [*range(200)]
    assert sorted(crowd.runs()) == [*range(200)]
    assert {request.finish().status for request in stuck} == {200}
    wait_until(lambda: server.status()["recycles"]["max_requests"], "a recycle")
