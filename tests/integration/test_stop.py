"""A stop serves what has arrived, finishes what runs, and escalates at the deadline."""

import contextlib
import os
import shutil
import signal
import subprocess

import psutil
import pytest

from tests.harness.clients import CutResponse, connect
from tests.harness.scripts import (
    begin_held_request,
    journal,
    reload,
    wait_for_no_workers,
    wait_until_held,
    write_app,
)
from tests.harness.server import FPM
from tests.harness.traffic import runs_in
from tests.harness.waiting import PATIENCE, wait_until

NOTES_ITS_END = """
    def shutdown(): note("shutdown", os.getpid())
    def before_exit(): note("before_exit", os.getpid())
"""
STREAMS = """
    def get_finite():
        (FOLDER / "finite.held").touch()
        while not (FOLDER / "finite").exists():
            yield "."
            time.sleep(0.01)
        yield "end"

    def get_endless():
        (FOLDER / "endless.held").touch()
        while True:
            yield "."
            time.sleep(0.01)
"""


def is_refused(address):
    try:
        connect(address).close()
    except (ConnectionRefusedError, ConnectionResetError, FileNotFoundError):
        return True
    return False


def post_five(server, cleanup):
    clients = [cleanup.enter_context(server.connect()) for _ in range(5)]
    for number, client in enumerate(clients):
        client.send("POST", "/count", b"%d" % number)
    return clients


def assert_five_answered(clients, folder):
    assert [client.receive().text for client in clients] == list("01234")
    assert runs_in(folder) == dict.fromkeys(range(5), 1)


@pytest.mark.parametrize("listen", ["tcp", "unix"])
def test_the_backlog_is_served_and_later_connections_are_refused(serve, folder, cleanup, listen):
    server = serve("tests.apps.puppet:wsgi", "-w", 1, listen=listen)
    slow = begin_held_request(server, "slow", cleanup)
    server.signal(signal.SIGSTOP)  # or the master would move the backlog to its queue
    waiting = post_five(server, cleanup)
    server.signal(signal.SIGTERM)
    server.signal(signal.SIGCONT)

    wait_until(lambda: is_refused(server.address), "a refusal")
    (folder / "slow").touch()

    assert slow.receive().status == 200
    assert_five_answered(waiting, folder)
    assert server.wait() == 0


@pytest.mark.parametrize("gateway", ["wsgi", "asgi"])
def test_a_finite_stream_completes_and_an_endless_one_is_cut(serve, folder, cleanup, gateway):
    write_app(folder, NOTES_ITS_END + STREAMS)
    server = serve(
        f"app:{gateway}", "-w", 2, process_control_timeout=2, hook__before_exit="app:before_exit"
    )
    workers = sorted(map(str, server.workers()))
    finite, endless = (cleanup.enter_context(server.connect()) for _ in range(2))
    for client, name in ((finite, "finite"), (endless, "endless")):
        client.send("GET", f"/{name}")
        wait_until_held(folder, name)

    server.signal(signal.SIGQUIT)
    server.wait_for_events("stop")
    (folder / "finite").touch()

    assert finite.receive().text.endswith("end")
    with pytest.raises(CutResponse):
        endless.receive()
    assert server.wait() == 0
    assert sorted(journal(folder, "before_exit")) == workers
    assert sorted(journal(folder, "shutdown")) == (workers if gateway == "asgi" else [])


def test_an_idle_connection_may_send_one_last_request(serve, cleanup):
    server = serve("tests.apps.puppet:asgi", "-w", 1)
    talks, silent = (cleanup.enter_context(server.connect()) for _ in range(2))
    assert (talks.get().status, silent.get().status) == (200, 200)
    server.signal(signal.SIGTERM)
    wait_until(lambda: server.status()["state"] == "stopping")

    assert talks.get().status == 200
    assert silent.socket.recv(1) == b""
    assert server.wait() == 0


def test_a_worker_that_cannot_obey_is_killed_after_the_deadline(serve):
    server = serve("tests.apps.puppet:wsgi", "-w", 1, process_control_timeout="100ms")
    [worker] = server.workers()
    os.kill(worker, signal.SIGSTOP)
    assert server.stop() == 0
    assert f"child {worker} was killed (it did not exit by its deadline)" in server.log


def test_a_shutdown_that_hangs_is_cut_short(serve, folder):
    write_app(folder, "def shutdown(): hold('never')")
    server = serve("app:asgi", "-w", 1, process_control_timeout="100ms")
    assert server.stop() == 0
    assert "the app's shutdown outlasted process_control_timeout" in server.log


def test_the_first_int_is_graceful_and_the_second_is_not(serve, folder, cleanup):
    server = serve("tests.apps.puppet:asgi", "-w", 1, process_control_timeout=0)
    slow, endless = (begin_held_request(server, name, cleanup) for name in ("slow", "never"))
    server.signal(signal.SIGINT)
    server.wait_for_events("stop")
    (folder / "slow").touch()
    assert slow.receive().status == 200

    server.signal(signal.SIGINT)

    assert server.wait() == 0
    with pytest.raises(CutResponse):
        endless.receive()


def test_term_to_every_process_at_once_is_as_graceful(serve, folder, cleanup):
    """That is how systemd stops a unit by default."""
    write_app(folder, NOTES_ITS_END + "    import atexit; atexit.register(note, 'template', 'end')")
    server = serve("app:asgi", "-w", 2)
    slow = begin_held_request(server, "slow", cleanup)
    for process in [psutil.Process(server.pid), *server.descendants()]:
        with contextlib.suppress(psutil.NoSuchProcess):  # the master has stopped it already
            process.terminate()
    server.wait_for_events("stop")
    (folder / "slow").touch()

    assert slow.receive().status == 200
    assert server.wait() == 0
    assert len(journal(folder, "shutdown")) >= 2
    assert journal(folder, "template") == ["end"]


@pytest.mark.parametrize("stage", ["hold('start')", "def startup(): hold('start')"])
def test_a_stop_does_not_wait_for_a_start(serve, folder, stage):
    write_app(folder, stage)
    server = serve("app:asgi", "-w", 2, wait=False, listen="unix", process_control_timeout=0)
    wait_until_held(folder, "start")
    assert server.stop() == 0
    assert "ready to handle" not in server.log


def test_requests_that_came_during_the_start_are_served_before_the_stop(serve, folder, cleanup):
    write_app(folder, "hold('import')")
    server = serve("app:wsgi", "-w", 2, wait=False)
    wait_until_held(folder, "import")
    waiting = post_five(server, cleanup)
    server.signal(signal.SIGTERM)
    server.wait_for_events("stop")
    (folder / "import").touch()

    assert_five_answered(waiting, folder)
    assert server.wait() == 0


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_that_comes_while_the_master_sets_up_is_obeyed(serve, folder, number):
    settings = "[www]\napp = tests.apps.puppet:wsgi\n"
    os.mkfifo(folder / "pool.conf")
    server = serve("-y", "pool.conf", "-R", "-w", 1, wait=False, listen="unix")
    with (folder / "pool.conf").open("w") as pipe:  # opens once the master reads its settings
        server.signal(number)
        (folder / "pool.conf").unlink()
        (folder / "pool.conf").write_text(settings)
        pipe.write(settings)
    server.wait_for_log("stopped" if number == signal.SIGTERM else "reloaded")


def test_an_ondemand_pool_starts_a_worker_for_its_backlog(serve, folder, cleanup):
    server = serve("tests.apps.puppet:wsgi", pm="ondemand", pm__max_children=2)
    wait_for_no_workers(server)
    server.signal(signal.SIGSTOP)
    waiting = post_five(server, cleanup)
    server.signal(signal.SIGTERM)
    server.signal(signal.SIGCONT)

    assert_five_answered(waiting, folder)
    assert server.wait() == 0


def test_a_stop_ends_a_reload_and_fpm_stop_waits_for_the_exit(serve, folder, cleanup):
    write_app(folder)
    server = serve("app:wsgi", "-w", 1)
    slow = begin_held_request(server, "slow", cleanup)
    write_app(folder, "hold('import')")
    reloading = subprocess.Popen([*FPM, "reload", "--pid", str(server.pid)])
    cleanup.callback(reloading.kill)
    wait_until_held(folder, "import")

    stopping = subprocess.Popen([*FPM, "stop", "--pid", str(server.pid)])
    cleanup.callback(stopping.kill)

    assert reloading.wait(PATIENCE) == 1
    assert "the master is stopping" in reload(server)
    assert stopping.poll() is None
    (folder / "slow").touch()
    assert slow.receive().status == 200
    assert stopping.wait(PATIENCE) == 0
    assert server.process.poll() == 0


def test_stop_delay_serves_on_until_it_is_over(serve):
    server = serve("tests.apps.puppet:wsgi", "-w", 1, stop_delay="1h")
    server.signal(signal.SIGTERM)
    server.wait_for_events("stop")
    assert server.get().status == 200
    server.signal(signal.SIGINT)
    assert server.wait() == 0


@pytest.mark.skipif(os.geteuid() != 0 or not shutil.which("unshare"), reason="needs root, unshare")
def test_as_pid_1_it_reaps_orphans_quietly_and_stops_gracefully(serve, folder, cleanup):
    code = """
        def get_orphan():
            if (child := os.fork()) == 0:
                if os.fork() == 0:
                    hold("orphan")
                    os._exit(3)
                os._exit(0)
            os.waitpid(child, 0)
    """
    write_app(folder, code)
    as_pid_1 = ("unshare", "--pid", "--fork", "--mount-proc", "--kill-child", *FPM)
    server = serve("app:wsgi", "-w", 1, command=as_pid_1)
    assert "is running, pid 1\n" in server.log
    [master] = psutil.Process(server.pid).children()
    cleanup.callback(lambda: master.is_running() and master.kill())

    server.get("/orphan")
    assert len(master.children()) == 2
    log = server.log
    (folder / "orphan").touch()
    wait_until(lambda: len(master.children()) == 1, "the orphan to be reaped")
    slow = begin_held_request(server, "slow", cleanup)
    assert server.log == log

    master.terminate()
    server.wait_for_events("stop")
    (folder / "slow").touch()
    assert slow.receive().status == 200
    assert server.wait() == 0
