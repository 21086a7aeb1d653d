"""Every reason for replacing a worker goes through one routine, which loses nothing."""

import resource
import signal

import pytest

from tests.harness.clients import open_socket
from tests.harness.scripts import (
    begin_held_request,
    reload,
    replace_workers,
    wait_until_gone,
    wait_until_settled,
    write_app,
)
from tests.harness.traffic import Traffic
from tests.harness.waiting import wait_until

GROWS = """
    kept = []
    def get_grow():
        kept.append(b"x" * (60 << 20))
        hold("slow")
"""


@pytest.mark.parametrize("keep", [True, False], ids=["kept", "fresh"])
@pytest.mark.parametrize("protocol", ["http", "fastcgi"])
def test_each_post_runs_once_with_ten_requests_a_worker(serve, folder, protocol, keep):
    gateway = "wsgi" if keep == (protocol == "http") else "asgi"
    listen = "tcp" if protocol == "http" else "unix"
    server = serve(f"tests.apps.puppet:{gateway}", "-w", 2, "--max-requests", 10, listen=listen)
    with Traffic(server.address, protocol, keep=keep, total=2000, rate=1500) as traffic:
        pass
    traffic.assert_each_ran_once(folder)
    assert server.status()["recycles_total"] >= 2


def test_when_all_fall_due_together_the_number_serving_never_drops(serve):
    server = serve("tests.apps.puppet:wsgi", "-w", 4, "--max-requests", 20)
    with Traffic(server.address, rate=500, query="sleep=0.005"):
        replace_workers(server)
        server.wait_for_events("exit", 8)

    serving, counts = set(), []
    for event in server.events():
        if event["type"] == "ready":
            serving.add(event["pid"])
        elif event["type"] in ("drain", "crash"):
            serving.remove(event["pid"])
        else:
            continue
        counts.append(len(serving))
    assert set(counts[3:]) == {4, 5}


@pytest.mark.parametrize(
    "reason, directives",
    [
        ("max_requests", {"pm__max_requests": 1, "threads": 2}),
        ("max_memory", {"pm__max_memory": "40M"}),
        ("max_lifetime", {"pm__max_lifetime": "1s"}),
        ("operator", {}),
        ("reload", {}),
    ],
)
def test_a_request_in_flight_completes(serve, folder, cleanup, reason, directives):
    write_app(folder, GROWS)
    server = serve("app:wsgi", "-w", 1, **directives)
    slow = cleanup.enter_context(server.connect())
    slow.send("GET", "/grow")
    wait_until((folder / "slow.held").exists)
    [worker] = [w["pid"] for w in server.status()["workers"] if w["inflight_requests"]]

    if reason == "max_requests":
        server.get()
    elif reason in ("operator", "reload"):
        assert server.command("recycle" if reason == "operator" else "reload").returncode == 0
    wait_until(lambda: worker in [event["pid"] for event in server.events("drain")], "the drain")

    assert server.get().text != str(worker)
    (folder / "slow").touch()
    assert slow.receive().header("x-pid") == str(worker)
    server.wait_for_log(rf"child {worker} exited with code 0 .*\({reason}\)")
    assert slow.get().status == 200


@pytest.mark.parametrize("gateway", ["wsgi", "asgi"])
def test_memory_that_one_quick_request_retains_is_noticed(serve, folder, gateway):
    write_app(folder, GROWS)
    (folder / "slow").touch()
    server = serve(f"app:{gateway}", "-w", 1, pm__max_memory="40M")
    wait_until_gone(server, [int(server.get("/grow").header("x-pid"))])
    assert server.events("exit")[0]["reason"] == "max_memory"


@pytest.mark.parametrize("preload", ["yes", "no"])
def test_an_app_that_is_larger_than_the_limit_causes_no_recycle_loop(serve, folder, preload):
    write_app(folder, "model = b'x' * (60 << 20)")
    server = serve("app:wsgi", "-w", 1, pm__max_memory="40M", preload=preload)
    assert server.get("/?sleep=1.2").status == 200  # memory is looked at once a second
    assert len(server.events("start")) == 1
    assert ("over pm.max_memory" in server.log) == (preload == "no")


def test_one_slot_can_be_recycled(serve):
    server = serve("tests.apps.puppet:wsgi", "-w", 2)
    first, second = (worker["pid"] for worker in server.status()["workers"])
    assert server.command("recycle", "--slot", 1).returncode == 0
    wait_until_gone(server, [second])
    assert first in server.workers()


@pytest.mark.parametrize("gateway", ["wsgi", "asgi"])
def test_a_request_that_outlasts_the_drain_timeout_gets_503(serve, cleanup, gateway):
    server = serve(f"tests.apps.puppet:{gateway}", "-w", 1, pm__drain_timeout="300ms")
    endless = begin_held_request(server, "never", cleanup)
    replace_workers(server)
    assert endless.receive().status == 503
    assert "cut 1 request(s) at the deadline" in server.log
    assert server.status()["crashes_total"] == 0


def test_at_max_draining_a_recycle_waits_and_a_reload_hurries_the_oldest(serve, folder, cleanup):
    server = serve(
        "tests.apps.puppet:asgi", "-w", 1, pm__max_draining=1, process_control_timeout="300ms"
    )
    endless = begin_held_request(server, "never", cleanup)
    server.admin.order("/admin/recycle")
    server.wait_for_events("drain")
    second = server.workers()

    server.admin.order("/admin/recycle")
    assert server.get("/?sleep=1.3").status == 200  # longer than a turn
    assert (server.workers(), len(server.events("start"))) == (second, 2)

    assert reload(server) is None
    assert endless.receive().status == 503
    order = [event["type"] for event in server.events() if event["type"] in ("start", "exit")]
    assert order[:4] == ["start", "start", "exit", "start"]


def test_ttin_and_ttou_add_and_remove_a_worker_but_never_the_last(serve):
    server = serve("tests.apps.puppet:wsgi", "-w", 1)
    for number, size in ((signal.SIGTTIN, 2), (signal.SIGTTOU, 1), (signal.SIGTTOU, 1)):
        server.signal(number)
        wait_until(lambda: len(server.status()["workers"]) == size)  # noqa: B023
    assert server.get().status == 200


@pytest.mark.parametrize("gateway", ["wsgi", "asgi"])
def test_a_recycle_drops_none_of_ten_thousand_idle_connections(serve, cleanup, gateway):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (limits[1], limits[1]))
    cleanup.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
    server = serve(f"tests.apps.puppet:{gateway}", "-w", 2)
    address = server.address

    def ask(batch):
        for sock in batch:
            sock.sendall(b"HEAD / HTTP/1.1\r\nHost: localhost\r\n\r\n")
        assert {sock.recv(4096)[:12] for sock in batch} == {b"HTTP/1.1 200"}

    batches = []
    for _ in range(40):
        batches.append([cleanup.enter_context(open_socket(address)) for _ in range(250)])
        ask(batches[-1])

    replace_workers(server)

    wait_until_settled(server)
    for batch in batches:
        ask(batch)
