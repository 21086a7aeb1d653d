"""`pm = adaptive` on the real server. tests/unit/test_adaptive.py has the long traces."""

import os
import sys

import pytest

from tests.harness.held_requests import HeldRequests
from tests.harness.server import FPM
from tests.harness.traffic import Traffic
from tests.harness.waiting import wait_until

WSGI, ASGI = "tests.apps.puppet:wsgi", "tests.apps.puppet:asgi"

BURNER = """
import time

def application(environ, start_response):
    until = time.thread_time() + 0.005
    while time.thread_time() < until:
        pass
    start_response("200 OK", [])
    return [environ["wsgi.input"].read()]
"""


def on_machine(cpus=1000, memory=1 << 40):
    """A busy machine rightly stops growth, so these masters are told of a roomier one."""
    script = (
        "from fpm.system import resources as r; from fpm.cli.main import main;"
        f"r.cpu_count = lambda: {cpus}; r.available_memory = lambda: {memory}; main()"
    )
    return {"command": (sys.executable, "-c", script), "pm": "adaptive"}


def size(server):
    return len(server.status()["workers"])


@pytest.mark.parametrize(
    ("app", "lanes"),
    [(WSGI, {}), (WSGI, {"threads": 2}), (ASGI, {"max_concurrency": 2})],
    ids=["wsgi", "threads", "asgi"],
)
def test_it_grows_under_load_and_shrinks_after_and_loses_nothing(serve, folder, app, lanes):
    server = serve(app, pm__max_children=6, pm__cooldown="300ms", **lanes, **on_machine())
    assert size(server) == 1
    with Traffic(server.address, connections=12, query="sleep=0.1") as traffic:
        wait_until(lambda: len(server.workers()) >= 4, "growth")
        traffic.wait_for_more(12)
    wait_until(lambda: size(server) == 1, "the pool to shrink")
    traffic.assert_each_ran_once(folder)
    server.wait_for_log(r"1 -> \d workers: queue wait \d+ms is over 50ms; \d+ waiting")
    server.wait_for_log(r"-> 1 workers: targets met for 0.3s")


def test_a_surge_is_met_before_any_of_its_requests_has_finished(serve):
    server = serve(WSGI, pm__max_children=12, pm__min_children=4, **on_machine())
    with Traffic(server.address, connections=2, total=30, query="sleep=0.1"):
        pass
    with HeldRequests(server, 60) as held:
        held.wait_for_running(8)
    server.wait_for_log(r"workers: a surge would take queue wait over 50ms; \d+ waiting")


def test_short_memory_stops_growth_but_not_an_empty_pools_first_worker(serve):
    server = serve(WSGI, pm__max_children=6, pm__min_children=0, **on_machine(memory=0))
    wait_until(lambda: size(server) == 0)
    with HeldRequests(server, 4) as held:
        held.wait_for_running(1)
        server.wait_for_log("but memory is short")
        assert size(server) == 1


def test_a_cpu_bound_app_does_not_run_away(serve, folder):
    (folder / "burner.py").write_text(BURNER)
    on_one_cpu = ("taskset", "--cpu-list", str(max(os.sched_getaffinity(0))), *FPM)
    server = serve("burner", pm="adaptive", pm__max_children=32, command=on_one_cpu)
    with Traffic(server.address, connections=40) as traffic:
        server.wait_for_log("but the CPUs are saturated")
        traffic.wait_for_more(200)
    assert not traffic.failures
    assert size(server) <= 8
