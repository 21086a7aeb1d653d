"""Workers, templates and masters that die."""

import os
import signal

import psutil
import pytest

from tests.harness.clients import CutResponse
from tests.harness.scripts import (
    SYNTAX_ERROR,
    begin_held_request,
    journal,
    replace_workers,
    templates,
    version_of,
    wait_until_gone,
    wait_until_held,
    write_app,
)
from tests.harness.server import FPM, is_alive
from tests.harness.traffic import Traffic
from tests.harness.waiting import wait_until


def kill_a_worker(server, number=signal.SIGKILL):
    worker = min(wait_until(server.workers, "a worker"))
    os.kill(worker, number)
    wait_until_gone(server, [worker])
    return worker


def test_each_end_is_logged_with_its_cause(serve, folder, cleanup):
    write_app(folder, "def get_exit(): os._exit(7)")
    server = serve("app:wsgi", "-w", 1, pm__restart_backoff="10ms", rlimit_core=0)
    [exited] = server.workers()
    cleanup.enter_context(server.connect()).send("GET", "/exit")
    wait_until_gone(server, [exited])
    killed, faulted = (kill_a_worker(server, each) for each in (signal.SIGKILL, signal.SIGSEGV))

    assert server.get().status == 200
    assert f"child {exited} exited with code 7" in server.log
    assert f"child {killed} was killed by signal 9 (SIGKILL)" in server.log
    assert f"child {faulted} was killed by signal 11 (SIGSEGV)" in server.log
    assert server.status()["crashes_total"] == 3


def test_a_killed_worker_costs_only_the_request_that_it_held(serve, folder, cleanup):
    server = serve("tests.apps.puppet:wsgi", "-w", 2)
    lost = begin_held_request(server, "lost", cleanup)
    [victim] = [w["pid"] for w in server.status()["workers"] if w["inflight_requests"]]
    neighbour = begin_held_request(server, "slow", cleanup)
    queued = [cleanup.enter_context(server.connect()) for _ in range(5)]
    for client in queued:
        client.send()

    os.kill(victim, signal.SIGKILL)

    with pytest.raises(CutResponse):
        lost.receive()
    assert [client.receive().status for client in queued] == [200] * 5
    (folder / "slow").touch()
    assert neighbour.receive().status == 200


def test_a_kill_for_lack_of_memory_is_named(serve, folder):
    """The kernel's counter is played by a file, since a test cannot run the machine out."""
    counter = folder / "oom_kills"
    counter.write_text("4")
    master = (
        "import pathlib, runpy, fpm.system.resources as resources;"
        f"resources.oom_kills = lambda: int(pathlib.Path('{counter}').read_text());"
        "runpy.run_module('fpm', run_name='__main__')"
    )
    server = serve("tests.apps.puppet:wsgi", "-w", 2, command=(FPM[0], "-c", master))
    first, second = server.workers()
    counter.write_text("5")
    for worker in (first, second):
        os.kill(worker, signal.SIGKILL)
        wait_until_gone(server, [worker])

    assert f"child {first} was killed by the kernel for lack of memory" in server.log
    assert f"child {second} was killed by signal 9" in server.log


def test_repeated_crashes_back_off_and_a_healthy_run_resets_that(serve):
    server = serve(
        "tests.apps.puppet:wsgi", "-w", 1, pm__restart_backoff="20ms", pm__restart_backoff_max="2s"
    )
    for _ in range(4):
        kill_a_worker(server)
    assert server.get("/?sleep=2").status == 200
    kill_a_worker(server)
    assert server.get().status == 200

    assert [event["reason"] for event in server.events("backoff")] == ["0.02s", "0.04s", "0.08s"]


@pytest.mark.parametrize("gateway", ["wsgi", "asgi"])
def test_term_to_a_worker_recycles_it(serve, folder, cleanup, gateway):
    server = serve(f"tests.apps.puppet:{gateway}", "-w", 1)
    slow = begin_held_request(server, "slow", cleanup)
    [worker] = server.workers()
    os.kill(worker, signal.SIGTERM)
    server.wait_for_events("drain")
    (folder / "slow").touch()
    assert slow.receive().text == str(worker)
    wait_until_gone(server, [worker])
    assert server.status()["crashes_total"] == 0


@pytest.mark.parametrize(
    "code, cause",
    [(SYNTAX_ERROR, "SyntaxError"), ("def startup(): raise OSError('no database')", "no database")],
)
def test_an_app_that_does_not_start_ends_the_master_with_1(serve, folder, code, cause):
    write_app(folder, code)
    server = serve("app:asgi", "-w", 2, wait=False, listen="unix")
    assert server.wait() == 1
    assert server.log.count(cause) == 1


def test_one_worker_that_fails_to_start_does_not_end_the_master(serve, folder):
    code = "def startup(): assert not is_first('one'), 'lost the race'; hold('other')"
    write_app(folder, code)
    server = serve("app:asgi", "-w", 2, wait=False)
    wait_until_held(folder, "other")
    server.wait_for_events("backoff")
    (folder / "other").touch()
    server.wait_until_ready()
    wait_until(lambda: len(server.workers()) == 2)


def test_a_busy_import_or_request_is_not_taken_for_a_dead_worker(serve, folder):
    code = """
        import ctypes
        def get_busy(): ctypes.PyDLL(None).usleep(1_500_000)  # keeps the GIL, as a long C call does
        get_busy()
    """
    write_app(folder, code)
    strict = serve("app:wsgi", "-w", 1, "--timeout", "200ms", preload="no", wait=False)
    usual = serve("app:wsgi", "-w", 1)
    assert usual.get("/busy").status == 200
    assert strict.wait_until_ready().get().status == 200
    assert len(usual.events("start")) == len(strict.events("start")) == 1


def test_a_dead_template_is_rebuilt_while_its_workers_serve(serve, folder):
    write_app(folder, "def child_exit(pid): note('gone', pid)")
    server = serve("app:wsgi", "-w", 2, hook__child_exit="app:child_exit")
    workers = server.workers()
    with Traffic(server.address, connections=2, rate=200) as traffic:
        templates(server)[0].kill()
        server.wait_for_log("the template .* was killed by signal 9")
        traffic.wait_for_more(20)
        assert server.workers() == workers
        replace_workers(server)
        traffic.wait_for_more(20)

    traffic.assert_each_ran_once(folder)
    assert server.status()["crashes_total"] == 0
    wait_until(lambda: set(map(int, journal(folder, "gone"))) == workers, "hook.child_exit")


def test_workers_stay_if_their_template_cannot_be_rebuilt(serve, folder):
    write_app(folder)
    server = serve("app:wsgi", "-w", 1, pm__restart_backoff="50ms")
    workers = server.workers()
    write_app(folder, SYNTAX_ERROR)
    templates(server)[0].kill()
    server.admin.order("/admin/recycle")
    server.wait_for_log("SyntaxError")
    assert (server.workers(), version_of(server)) == (workers, "1")

    write_app(folder)
    wait_until_gone(server, workers)


@pytest.mark.parametrize("gateway, listen", [("wsgi", "tcp"), ("asgi", "unix")])
def test_a_killed_master_leaves_nothing_and_frees_its_address(
    serve, folder, cleanup, gateway, listen
):
    write_app(folder, "def before_exit(): print('bye'); note('end', os.getpid())")
    address = folder / "app.sock" if listen == "unix" else listen
    server = serve(f"app:{gateway}", "-w", 2, listen=address, hook__before_exit="app:before_exit")
    slow = begin_held_request(server, "slow", cleanup)
    family = server.descendants()

    server.signal(signal.SIGKILL)
    server.wait()
    heir = serve("app:wsgi", "-w", 1, listen=server.address)

    assert heir.get().status == 200
    (folder / "slow").touch()
    assert slow.receive().status == 200
    wait_until(lambda: not any(map(is_alive, family)), "the orphans to exit")
    assert len(journal(folder, "end")) == 2


@pytest.mark.parametrize("preload", ["yes", "no"])
def test_a_master_killed_during_the_import_leaves_nothing(serve, folder, preload):
    write_app(folder, "hold('import')")
    server = serve("app:wsgi", "-w", 1, wait=False, preload=preload, process_control_timeout=0)
    wait_until_held(folder, "import")
    family = server.descendants()
    server.signal(signal.SIGKILL)
    server.wait()
    wait_until(lambda: not any(map(is_alive, family)), "the orphans to exit")


def test_memory_faults_bring_an_emergency_restart(serve, folder):
    write_app(folder)
    server = serve(
        *("app:wsgi", "-w", 2),
        emergency_restart_threshold=2,
        emergency_restart_interval="1m",
        pm__restart_backoff="10ms",
        rlimit_core=0,
    )
    [template] = templates(server)
    kill_a_worker(server, signal.SIGKILL)
    kill_a_worker(server, signal.SIGSEGV)
    assert server.get().status == 200
    assert not server.events("reload")

    kill_a_worker(server, signal.SIGBUS)

    server.wait_for_log("2 workers died of memory faults")
    server.wait_for_log("reloaded")
    wait_until(lambda: not psutil.pid_exists(template.pid), "the old template to exit")
