"""A stuck request stays stuck until the test lets it go, so a request behind it would never end."""

from collections import Counter

import pytest

from tests.harness.crowd import gather_fixture, pool_of  # noqa: F401
from tests.harness.waiting import wait_until


@pytest.mark.parametrize(
    ("kind", "route", "by"),
    [
        ("sync", "tcp-http", "sleep"),
        ("sync", "unix-fastcgi", "sleep"),
        ("sync", "unix-http-nginx", "sleep"),
        ("threads", "unix-http", "sleep"),
        ("threads", "unix-fastcgi-nginx", "sleep"),
        ("asgi", "tcp-fastcgi", "await"),
        ("asgi", "tcp-http-nginx", "await"),
    ],
)
def test_fast_requests_pass_three_slow_ones(gather, kind, route, by):
    crowd = gather(route, *pool_of(kind, 4))
    kept = [crowd.kept() for _ in range(16)]
    stuck = [crowd.stick(by, kept.pop()) for _ in range(3)]

    for round in range(3):
        clients = [*kept, *(crowd.connect() for _ in range(3))]
        for number, client in enumerate(clients):
            crowd.post(round * 16 + number, client)
        assert {client.receive().status for client in clients} == {200}

    assert sorted(crowd.runs()) == [*range(48)]
    assert {request.finish().status for request in stuck} == {200}


@pytest.mark.parametrize(("gateway", "by"), [("wsgi", "loop"), ("asgi", "sleep")])
def test_connections_leave_a_worker_that_computes_or_blocks_its_loop(gather, gateway, by):
    crowd = gather("tcp-http", f"tests.apps.stuck:{gateway}", "--workers", 2)
    kept = [crowd.kept() for _ in range(16)]
    stuck = crowd.stick(by, kept.pop(0))

    pids = {int(client.get().body) for client in [*kept, crowd.connect(), crowd.connect()]}

    assert stuck.pid not in pids
    assert stuck.finish().status == 200


@pytest.mark.parametrize("kind", ["sync", "threads", "asgi"])
def test_new_connections_avoid_a_worker_whose_gil_is_held(gather, kind):
    crowd = gather("unix-http", *pool_of(kind, 2 if kind == "sync" else 4))
    stuck = crowd.stick("gil")
    wait_until(lambda: "stuck_in_gil" in str(crowd.server.admin.get("/admin/stacks")))

    pids = {int(crowd.connect().get().body) for _ in range(20)}

    assert stuck.pid not in pids
    assert stuck.finish().status == 200


def test_a_request_that_arrives_with_a_slow_one_does_not_wait_for_it(gather):
    crowd = gather("tcp-http", *pool_of("sync", 2))
    for _ in range(10):
        first, *others = [crowd.kept() for _ in range(4)]
        stuck = crowd.send_stuck(client=first)
        for client in others:
            client.send()
        assert {client.receive().status for client in others} == {200}
        assert stuck.finish().status == 200


@pytest.mark.parametrize("route", ["tcp-fastcgi", "unix-fastcgi-nginx"])
def test_idle_kept_fastcgi_connections_hold_no_worker(gather, route):
    crowd = gather(route, *pool_of("sync", 2))
    server = crowd.server
    stuck = [crowd.stick() for _ in range(2)]
    # All at once, so that nginx too opens a connection for each.
    kept = [crowd.post(number) for number in range(14)]
    crowd.wait_for_depth(14)
    assert {request.finish().status for request in stuck} == {200}
    assert {client.receive().status for client in kept} == {200}
    assert sum(worker["connections"] for worker in server.status()["workers"]) == 16

    assert server.get(protocol="fastcgi").status == 200


@pytest.mark.parametrize(
    ("kind", "route"), [("sync", "tcp-http"), ("threads", "unix-fastcgi"), ("asgi", "unix-http")]
)
def test_silent_and_trickling_clients_delay_no_one(gather, kind, route):
    crowd = gather(route, *pool_of(kind, 2))
    silent = [crowd.connect() for _ in range(200)]
    trickling = [crowd.connect() for _ in range(200)]
    message = trickling[0].encode("POST", "/", b"a slow body")
    # An ASGI app is called before its body, and so takes a place under max_concurrency.
    pauses = [1, 9, 20] if kind == "asgi" else [1, 20, len(message) - 20, len(message) - 10]

    for start, end in zip([0, *pauses], pauses, strict=False):
        for client in trickling:
            client.socket.sendall(message[start:end])
        assert crowd.connect().get().status == 200

    for client in trickling:
        client.socket.sendall(message[pauses[-1] :])
    assert {client.receive().body for client in trickling} == {b"a slow body"}
    assert {client.get().status for client in silent[::20]} == {200}


def test_silent_and_trickling_clients_take_no_place_in_the_queue(gather):
    crowd = gather("tcp-http", *pool_of("sync", 1), queue__capacity=2, ping__path="/ping")
    stuck = crowd.stick()
    slow = [crowd.connect() for _ in range(100)]
    message = slow[0].encode("GET", "/ping")
    for client in slow[::2]:
        client.socket.sendall(message[:7])
    assert crowd.connect().get("/ping").status == 200  # so the master has seen all before it

    assert crowd.server.status()["queue_depth"] == 0
    waiting = crowd.enqueue(1)
    for client in slow[::2]:
        client.socket.sendall(message[7:])

    assert {client.receive().text for client in slow[::2]} == {"pong"}
    stuck.finish()
    assert waiting.receive().status == 200


@pytest.mark.parametrize(
    ("route", "is_burst"), [("tcp-http", True), ("unix-http", False), ("unix-http-nginx", True)]
)
def test_asgi_workers_share_long_lived_connections_evenly(gather, route, is_burst):
    crowd = gather(route, "tests.apps.stuck:asgi", "--workers", 4)

    clients = []
    for _ in range(200):
        clients.append(crowd.connect())
        clients[-1].send("GET", "/?hold=end" if route.endswith("nginx") else "/")
        if not is_burst:
            assert clients[-1].receive().status == 200

    def held():
        counts = [worker["connections"] for worker in crowd.server.status()["workers"]]
        return counts if sum(counts) == 200 else None

    counts = wait_until(held, "200 connections")
    (crowd.server.folder / "end").touch()
    assert max(counts) <= 1.25 * 200 / 4, counts


def test_threaded_workers_share_kept_connections(gather):
    crowd = gather("tcp-http", *pool_of("threads", 64, workers=2))

    holders = Counter(crowd.connect().get().body for _ in range(40))

    assert max(holders.values()) <= 28, holders


def test_a_threaded_worker_takes_only_what_it_has_threads_for(gather):
    crowd = gather("unix-http", *pool_of("threads", 6, workers=2))
    kept = [crowd.kept() for _ in range(4)]

    sent = [crowd.send_stuck(client=client) for client in [*kept, None, None, None, None]]

    wait_until(lambda: sum(bool(request.pid) for request in sent) == 6, "six to run")
    crowd.wait_for_depth(2)
    running = [request for request in sent if request.pid]
    assert [*Counter(request.pid for request in running).values()] == [3, 3]
    for worker in crowd.server.status()["workers"]:
        assert worker["inflight_requests"] == worker["connections"] == 3
        assert worker["request"]["uri"] in {r.target for r in running if r.pid == worker["pid"]}
    running[0].finish()
    crowd.wait_for_depth(1)
    for request in sent:
        request.release()
    assert {request.finish().status for request in sent if request is not running[0]} == {200}
    wait_until(lambda: crowd.server.status()["idle"] == 2)
    assert crowd.server.status()["requests_total"] == 12
