import json
import os
import re
import signal
import time

import psutil
import pytest

from tests.harness.clients import CutResponse, connect
from tests.harness.crowd import gather_fixture, pool_of  # noqa: F401
from tests.harness.waiting import wait_until


def app_frame(by):
    return rf"stuck_in_{'await' if by == 'task' else by}\(\) \S+/tests/apps/stuck.py:\d+"


def ages(server):
    return [w["request"]["seconds"] for w in server.status()["workers"] if w["request"]]


def wait_for_replacement(server, pid):
    wait_until(lambda: not psutil.pid_exists(pid), "the hung worker to go")
    wait_until(server.workers, "a new worker")


@pytest.mark.parametrize("kind", ["sync", "threads", "asgi"])
def test_the_slow_log_names_the_request_and_the_apps_line(gather, folder, kind):
    slowlog = folder / "slow.log"
    crowd = gather(
        "tcp-http",
        *pool_of(kind, 1 if kind == "sync" else 2),
        slowlog=slowlog,
        request_slowlog_timeout="200ms",
    )
    ways = ["sleep", "loop", "gil", *(["await", "task"] if kind == "asgi" else [])]

    for by in ways:
        stuck = crowd.stick(by)
        entry = rf'pid {stuck.pid}\n.*\nrequest = "GET {re.escape(stuck.target)}" \((.*)s\)\n'
        found = wait_until(lambda: re.search(entry + r"((.+\n)+)", slowlog.read_text()))  # noqa: B023
        assert float(found[1]) >= 0.2
        assert re.search(app_frame(by), found[2]), found[2]
        assert stuck.finish().status == 200
        wait_until(lambda: crowd.server.status()["idle"])

    assert slowlog.read_text().count("request = ") == len(ways)
    assert crowd.server.status()["slow_requests_total"] == len(ways)


@pytest.mark.parametrize("framework", ["fastapi", "django"])
def test_stacks_follow_a_request_into_a_frameworks_tasks_and_threads(gather, framework):
    crowd = gather("tcp-http", f"tests.apps.stuck_views:{framework}_app()", "--workers", 1)
    stuck = {by: crowd.stick(by) for by in ("await", "sleep")}

    [worker] = crowd.server.admin.get("/admin/stacks")["workers"]

    stacks = {s["request"]["uri"]: s["frames"] for s in worker["stacks"] if s["request"]}
    for by, request in stuck.items():
        found = re.findall(r"stuck_in_(\w+)", "\n".join(stacks[request.target]))
        assert found == [by]


def test_stacks_show_what_blocks_the_loop_ahead_of_hundreds_of_waiting_requests(gather):
    crowd = gather("tcp-http", "tests.apps.stuck:asgi", "--workers", 1)
    for _ in range(600):
        crowd.connect().send("PUT", "/", headers={"Content-Length": 1})  # the body never comes
    wait_until(lambda: crowd.server.status()["workers"][0]["inflight_requests"] == 600)
    blocker = crowd.stick("sleep")

    stacks = crowd.server.admin.get("/admin/stacks")["workers"][0]["stacks"]

    assert stacks[0]["request"]["uri"] == blocker.target
    assert re.fullmatch(r"and \d+ more requests", stacks[-1]["name"])


def test_the_slow_log_finds_the_thread_that_holds_the_gil(gather):
    crowd = gather("tcp-http", *pool_of("threads", 3), request_slowlog_timeout="1s")
    sleepers = [crowd.stick("sleep") for _ in range(2)]
    holder = crowd.stick("gil")

    crowd.server.wait_for_log(app_frame("gil"))

    assert {request.finish().status for request in [holder, *sleepers]} == {200}


@pytest.mark.parametrize(
    ("kind", "route", "by", "directive"),
    [
        ("sync", "tcp-http", "sleep", "request_terminate_timeout"),
        ("sync", "unix-fastcgi-nginx", "loop", "timeout"),
        ("threads", "unix-http-nginx", "sleep", "request_terminate_timeout"),
        ("threads", "tcp-uwsgi", "sleep", "timeout"),
        ("asgi", "unix-fastcgi", "await", "request_terminate_timeout"),
        ("asgi", "tcp-http", "sleep", "request_terminate_timeout"),
        ("asgi", "unix-http-nginx", "sleep", "timeout"),
    ],
)
def test_a_hung_request_gets_504_and_capacity_returns(gather, kind, route, by, directive):
    places = 1 if kind == "sync" else 2
    crowd = gather(route, *pool_of(kind, places), **{directive: "1s"})
    server = crowd.server
    idle = crowd.connect() if "uwsgi" in route else crowd.kept()
    began = time.monotonic()
    hung = crowd.stick(by)

    assert hung.client.receive().status == 504

    assert time.monotonic() - began >= 1
    server.wait_for_log(rf"timed out \({directive}\)\n(.*\n)?.*{app_frame(by)}")
    assert hung.target in server.log
    assert idle.get().status == 200
    wait_for_replacement(server, hung.pid)
    status = server.status()
    assert (status["request_timeouts_total"], status["crashes_total"]) == (1, 0)
    assert (status["recycles"]["timeout"], status["responses"]["5xx"]) == (1, 1)


@pytest.mark.parametrize("kind", ["threads", "asgi"])
def test_the_neighbours_of_a_hung_request_finish(gather, kind):
    crowd = gather("tcp-http", *pool_of(kind, 2), request_terminate_timeout="3s")
    hung = crowd.stick()
    wait_until(lambda: ages(crowd.server)[0] > 1.7)
    neighbour = crowd.stick()

    assert hung.client.receive().status == 504

    assert (neighbour.pid, neighbour.finish().status) == (hung.pid, 200)


@pytest.mark.parametrize("kind", ["sync", "threads", "asgi"])
def test_a_stream_that_keeps_sending_outlasts_the_timeout(gather, kind):
    crowd = gather("tcp-http", *pool_of(kind, 1 if kind == "sync" else 2), timeout="1s")
    stream = crowd.stick(action="drip")

    wait_until(lambda: ages(crowd.server)[0] > 2.2)

    assert stream.finish().body.startswith(b"drip\n")
    assert crowd.server.status()["request_timeouts_total"] == 0


def test_an_app_that_keeps_reading_and_a_client_that_pauses_outlast_the_timeout(gather, folder):
    crowd = gather("unix-http", *pool_of("sync", 2), timeout="1s")
    reader, pauser = crowd.connect(), crowd.connect()
    body = bytes(16 << 20)
    pauser.send("POST", "/", body)
    reader.send("POST", "/?sip=enough", bytes(1000))

    wait_until(lambda: max(ages(crowd.server), default=0) > 2.2)
    (folder / "enough").touch()

    assert reader.receive().status == 200
    assert pauser.receive().body == body
    assert crowd.server.status()["request_timeouts_total"] == 0


def test_a_stream_past_the_terminate_timeout_looks_cut(gather):
    crowd = gather("tcp-http", *pool_of("sync", 1), request_terminate_timeout="500ms")
    with pytest.raises(CutResponse):
        crowd.stick(action="drip").client.receive()


def test_the_timeout_holds_for_a_blocked_loop_that_is_draining(gather):
    crowd = gather("tcp-http", *pool_of("asgi", 2), timeout="1500ms")
    hung = crowd.stick("sleep")

    crowd.server.admin.order("/admin/recycle")

    assert hung.client.receive().status == 504
    wait_for_replacement(crowd.server, hung.pid)


@pytest.mark.parametrize(
    ("kind", "directive"),
    [("sync", "request_terminate_timeout"), ("threads", "timeout"), ("asgi", "timeout")],
)
def test_a_call_that_holds_the_gil_past_a_timeout_is_killed(gather, kind, directive):
    crowd = gather("tcp-http", *pool_of(kind, 1 if kind == "sync" else 2), **{directive: "500ms"})
    server = crowd.server
    hung = crowd.stick("gil")

    with pytest.raises(CutResponse):
        hung.client.receive()

    server.wait_for_log(rf"timed out \({directive}\)\n.*{app_frame('gil')}")
    server.wait_for_log(f"a call that holds the GIL outlasted {directive}")
    assert crowd.connect().get().status == 200


def test_a_pause_of_the_whole_server_is_no_hang(gather):
    crowd = gather("tcp-http", *pool_of("asgi", 2), timeout="500ms")
    server = crowd.server
    kept = crowd.kept()
    processes = [server.pid, *server.workers()]

    for pid in processes:
        os.kill(pid, signal.SIGSTOP)
    time.sleep(2)  # as under `docker pause`, for longer than the master gives a silent worker
    for pid in processes:
        os.kill(pid, signal.SIGCONT)
        time.sleep(0.1)

    assert int(kept.get().body) == processes[1]
    assert server.status()["request_timeouts_total"] == 0


@pytest.mark.parametrize(
    ("kind", "ways"),
    [
        ("sync", ["sleep", "gil"]),
        ("threads", ["sleep", "loop"]),
        ("asgi", ["task", "await", "sleep"]),
    ],
)
def test_an_operator_sees_everything_while_all_are_stuck(gather, folder, kind, ways):
    admin = folder / "admin.sock"
    crowd = gather("unix-http", *pool_of(kind, len(ways)), admin__listen=admin)
    server = crowd.server
    stuck = [crowd.stick(by) for by in ways]
    crowd.enqueue(1)

    [pool] = json.loads(server.command("status", "--json").stdout)["pools"]
    printed = server.command("stacks").stdout
    workers = server.admin.get("/admin/stacks")["workers"]

    assert (pool["idle"], pool["queue_depth"]) == (0, 1)
    stacks = {s["request"]["uri"]: s for w in workers for s in w["stacks"] if s["request"]}
    for by, request in zip(ways, stuck, strict=True):
        assert re.search(app_frame(by), "\n".join(stacks[request.target]["frames"]))
        assert request.target in printed
    assert "stuck_in_sleep" in printed
    for path in ("/healthz", "/readyz", "/metrics"):
        with connect(f"unix:{admin}") as client:
            response = client.get(path)
        assert response.status == 200
    assert 'fpm_queue_depth{pool="www"} 1' in response.text
