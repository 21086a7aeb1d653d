"""Workers that fail or hang as they start cost a pool nothing that works."""

import signal

from tests.harness.scripts import (
    begin_held_request,
    templates,
    wait_for_no_workers,
    wait_until_gone,
    wait_until_held,
    write_app,
)
from tests.harness.waiting import wait_until

NEEDS_A_DATABASE = """
    def startup():
        if (FOLDER / "outage").exists():
            raise OSError("no database")
"""


def test_shrinking_keeps_the_worker_that_serves(serve, folder):
    write_app(folder, NEEDS_A_DATABASE)
    server = serve("app:asgi", "-w", 1)
    workers = server.workers()
    (folder / "outage").touch()
    server.admin.order("/admin/scale", workers=2)
    server.wait_for_events("backoff")

    server.admin.order("/admin/scale", workers=1)
    server.wait_for_events("scale", 2)

    assert server.workers() == workers
    assert server.get().status == 200


def test_an_empty_ondemand_pool_recovers_without_a_request(serve, folder, cleanup):
    """A load balancer sends none while /readyz fails."""
    write_app(folder, NEEDS_A_DATABASE)
    server = serve("app:asgi", "-w", 1, pm="ondemand", pm__process_idle_timeout="200ms")
    wait_for_no_workers(server)  # the first has been told to go, but may yet take a request
    client = begin_held_request(server, "request", cleanup)
    workers = server.workers()
    (folder / "outage").touch()
    server.admin.order("/admin/recycle")
    server.wait_for_events("backoff")
    (folder / "request").touch()
    assert client.receive().status == 200
    wait_until_gone(server, workers)
    assert server.status()["state"] == "failing"

    (folder / "outage").unlink()

    wait_until(lambda: server.status()["state"] == "serving", "the pool to recover")


def test_a_worker_that_hangs_in_the_fork_does_not_cost_the_template(serve, folder):
    write_app(
        folder, "os.register_at_fork(after_in_child=lambda: is_first('fork') and hold('never'))"
    )
    (folder / "fork").touch()
    server = serve("app:wsgi", "-w", 1, pm__start_timeout=3)
    before, workers = templates(server), server.workers()
    (folder / "fork").unlink()

    server.admin.order("/admin/recycle")
    wait_until_gone(server, workers)

    assert "pm.start_timeout" in server.log
    assert templates(server) == before


def test_a_stop_keeps_its_deadline_where_a_start_has_none(serve, folder, cleanup):
    write_app(folder, "def startup(): hold('never')")
    limits = {"pm__start_timeout": 0, "queue__timeout": 0, "process_control_timeout": "100ms"}
    server = serve("app:asgi", "-w", 1, wait=False, **limits)
    wait_until_held(folder, "never")
    client = cleanup.enter_context(server.connect())
    client.send("GET", "/")
    wait_until(lambda: server.status()["queue_depth"], "the request to be queued")

    server.signal(signal.SIGTERM)

    assert client.receive().status == 503
    assert server.wait() == 0
