"""static, dynamic and ondemand pools, on the real server."""

import os

import pytest

from tests.harness.held_requests import HeldRequests
from tests.harness.scripts import wait_for_no_workers
from tests.harness.server import FPM
from tests.harness.traffic import Traffic
from tests.harness.waiting import wait_until

WSGI, ASGI = "tests.apps.puppet:wsgi", "tests.apps.puppet:asgi"
ON_ONE_CPU = ("taskset", "--cpu-list", str(min(os.sched_getaffinity(0))), *FPM)


def dynamic(least, most, ceiling):
    return {
        "pm": "dynamic",
        "pm__min_spare_servers": least,
        "pm__max_spare_servers": most,
        "pm__max_children": ceiling,
    }


def ondemand(ceiling, idle_timeout):
    return {"pm": "ondemand", "pm__max_children": ceiling, "pm__process_idle_timeout": idle_timeout}


@pytest.mark.parametrize(
    ("app", "count", "reason"),
    [(WSGI, 3, "2 x 1 CPU + 1"), (ASGI, 1, "one per CPU, with 1 CPU")],
    ids=["wsgi", "asgi"],
)
def test_the_default_count_follows_the_cpus_and_is_explained(serve, app, count, reason):
    server = serve(app, command=ON_ONE_CPU)
    assert len(server.workers()) == server.status()["max_children"] == count
    assert server.log.count(f"{count} worker(s) by default: {reason}") == 1


def test_dynamic_keeps_spares_while_busy_and_sheds_them_after(serve):
    server = serve(WSGI, **dynamic(1, 3, 10))
    assert len(server.workers()) == 2
    with HeldRequests(server, 4) as held:
        held.wait_for_running(4)
        wait_until(lambda: server.status()["idle"] >= 1, "a spare")
        assert len(server.status()["workers"]) == 5
    wait_until(lambda: len(server.status()["workers"]) == 3, "the surplus to go")
    assert all("pm.max_spare_servers is 3" in event["reason"] for event in server.events("drain"))
    assert server.status()["max_children_reached_total"] == 0


def test_reaching_max_children_counts_once_an_episode_and_is_logged_once(serve):
    server = serve(WSGI, **ondemand(2, "1500ms"))
    wait_for_no_workers(server)
    for episode in (1, 2):
        with HeldRequests(server, 6) as held:
            held.wait_for_running(2)
            wait_until(lambda: server.status()["queue_depth"] == 4)
            held.release_one()
            held.wait_for_running(2)
            assert len(server.status()["workers"]) == 2
        wait_for_no_workers(server)
        assert server.status()["max_children_reached_total"] == episode
    assert server.log.count("reached pm.max_children, with 2 worker(s)") == 1


def test_each_ondemand_worker_retires_at_its_own_idle_timeout(serve):
    server = serve(WSGI, **ondemand(8, "300ms"))
    wait_for_no_workers(server)
    with HeldRequests(server, 3) as held:
        held.wait_for_running(3)
        left = server.workers()
        assert len(left) == 3
        while left:
            left.remove(held.release_one())
            wait_until(lambda: {w["pid"] for w in server.status()["workers"]} == left)
    assert [event["reason"] for event in server.events("drain")[-3:]] == ["idle for 0.3s"] * 3


@pytest.mark.parametrize(
    ("app", "protocol"), [(WSGI, "http"), (WSGI, "fastcgi"), (ASGI, "http")], ids=str
)
def test_a_kept_connection_outlives_every_ondemand_worker(serve, app, protocol):
    server = serve(app, listen="unix", **ondemand(2, "100ms"))
    pids = set()
    with server.connect(protocol) as client:
        for _ in range(3):
            wait_for_no_workers(server)
            pids.add(client.get().header("x-pid"))
    assert len(pids - {None}) == 3


def test_an_empty_ondemand_pool_reloads_and_is_empty_again(serve):
    server = serve(WSGI, **ondemand(2, "1h"))
    list(server.admin.reload(None))
    wait_for_no_workers(server)
    assert server.get().status == 200
    assert [worker["generation"] for worker in server.status()["workers"]] == [2]


@pytest.mark.parametrize(
    ("app", "lanes"), [(WSGI, {"threads": 3}), (ASGI, {"max_concurrency": 3})], ids=["wsgi", "asgi"]
)
def test_concurrent_workers_are_filled_before_more_are_started(serve, app, lanes):
    server = serve(app, **ondemand(8, "500ms"), **lanes)
    wait_for_no_workers(server)
    with HeldRequests(server, 8) as held:
        held.wait_for_running(8)
        assert len(server.status()["workers"]) == 3
    wait_for_no_workers(server)


def test_dynamic_keeps_a_spare_asgi_worker(serve):
    server = serve(ASGI, **dynamic(1, 1, 3))
    with HeldRequests(server, 1):
        wait_until(lambda: len(server.workers()) == 2)


@pytest.mark.parametrize("app", [WSGI, ASGI], ids=["wsgi", "asgi"])
def test_workers_that_come_and_go_between_requests_lose_none(serve, folder, app):
    server = serve(app, max_concurrency=1, **ondemand(3, "5ms"))
    with Traffic(server.address, connections=3, total=60, rate=40, query="sleep=0.01") as traffic:
        wait_until(lambda: len(server.events("drain")) > 1)
    traffic.assert_each_ran_once(folder)
    wait_for_no_workers(server)
    assert server.status()["crashes_total"] == 0
