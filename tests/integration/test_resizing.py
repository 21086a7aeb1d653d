"""`fpm scale`, TTIN, TTOU and `process.max`."""

import signal

import pytest

from tests.harness.clients import connect
from tests.harness.held_requests import HeldRequests
from tests.harness.traffic import Traffic
from tests.harness.waiting import wait_until

WSGI = "tests.apps.puppet:wsgi"


def wait_for_size(server, size, pool=None):
    def is_settled():
        return len(server.status(pool)["workers"]) == len(server.workers(pool)) == size

    wait_until(is_settled, f"{size} worker(s)")


def write_pools(folder, process_max=0, **pools):
    sections = (
        f"[{name}]\napp = {WSGI}\nlisten = {folder}/{name}.sock\n" + lines.replace("; ", "\n")
        for name, lines in pools.items()
    )
    path = folder / "pools.conf"
    path.write_text("\n".join([f"[global]\nprocess.max = {process_max}", *sections, ""]))
    return path


def test_an_operators_size_outlasts_a_reload_unless_that_brings_its_own(serve, folder):
    server = serve("-R", "-y", write_pools(folder, www="pm.max_children = 1"), listen=None)
    assert server.command("scale", 3).stdout == "Scaling to 3.\n"
    wait_for_size(server, 3)
    server.signal(signal.SIGTTOU)
    wait_for_size(server, 2)

    list(server.admin.reload(None))
    wait_for_size(server, 2)
    server.signal(signal.SIGTTIN)
    wait_for_size(server, 3)
    assert {worker["generation"] for worker in server.status()["workers"]} == {2}

    write_pools(folder, www="pm.max_children = 2")
    list(server.admin.reload(None))
    wait_for_size(server, 2)
    assert server.status()["max_children"] == 2


def test_shrinking_lets_busy_workers_finish_and_ttou_keeps_the_last(serve):
    server = serve(WSGI, "--workers", 3)
    with HeldRequests(server, 3) as held:
        held.wait_for_running(3)
        server.admin.order("/admin/scale", workers=1)
        wait_until(lambda: server.status()["draining"] == 2)
    wait_for_size(server, 1)
    last = server.workers()
    server.signal(signal.SIGTTOU)
    server.signal(signal.SIGUSR1)  # its log line shows that the signal before it has been handled
    server.wait_for_log("reopened")
    assert server.workers() == last


def test_other_pools_take_a_minimum_that_ttou_never_raises(serve):
    server = serve(WSGI, pm="ondemand", pm__max_children=4, pm__process_idle_timeout="100ms")
    wait_for_size(server, 0)
    with HeldRequests(server, 3) as held:
        held.wait_for_running(3)
        server.signal(signal.SIGTTOU)
    wait_for_size(server, 0)

    server.admin.order("/admin/scale", workers=2)
    wait_for_size(server, 2)
    server.signal(signal.SIGTTIN)
    wait_for_size(server, 3)
    for size in (2, 1, 0):
        server.signal(signal.SIGTTOU)
        wait_for_size(server, size)


@pytest.mark.parametrize(
    ("gateway", "threads", "route"),
    [("wsgi", 1, "direct"), ("wsgi", 4, "fastcgi"), ("asgi", 1, "http")],
)
def test_scaling_under_load_loses_nothing(serve, nginx, folder, gateway, threads, route):
    server = serve(f"tests.apps.puppet:{gateway}", "--workers", 2, threads=threads, listen="unix")
    front = server if route == "direct" else nginx(server.address, route)
    with Traffic(front.address, rate=300, query="sleep=0.005") as traffic:
        for size in (6, 1, 4, 1):
            server.admin.order("/admin/scale", workers=size)
            wait_for_size(server, size)
            traffic.wait_for_more(30)
        for size in (8, 1, 5, 2):  # these retire workers that are still starting
            server.admin.order("/admin/scale", workers=size)
        wait_for_size(server, 2)
        traffic.wait_for_more(30)
    traffic.assert_each_ran_once(folder)
    assert server.status()["crashes_total"] == 0
    assert "ERROR" not in server.log


def test_process_max_bounds_all_pools_and_leaves_none_without_a_worker(serve, folder):
    lazy = "pm = ondemand; pm.max_children = 4; pm.process_idle_timeout = 100ms"
    pools = write_pools(folder, 3, big="pm.max_children = 5", lazy=lazy)
    server = serve("-R", "-y", pools, listen=None)
    wait_for_size(server, 3, "big")
    wait_for_size(server, 0, "lazy")
    assert "[pool big] the pool has reached process.max, with 3 worker(s)" in server.log
    refused = server.command("scale", "big", 4)
    assert (refused.returncode, "process.max" in refused.stderr) == (1, True)

    # The worker that tries an empty pool's new code takes no other pool's place.
    list(server.admin.reload("lazy"))
    assert not [event for event in server.events("drain") if event["pool"] == "big"]

    with HeldRequests(server, 2, "lazy") as held:
        held.wait_for_running(1)
        wait_for_size(server, 2, "big")
        assert len(server.workers("lazy")) == 1
    wait_for_size(server, 3, "big")
    with connect(server.addresses("big")[0]) as client:
        assert client.get().status == 200


def test_static_pools_that_exceed_process_max_all_start(serve, folder):
    pools = write_pools(folder, 3, a="pm.max_children = 3", b="pm.max_children = 3")
    server = serve("-R", "-y", pools, listen=None)
    wait_for_size(server, 2, "a")
    wait_for_size(server, 1, "b")
