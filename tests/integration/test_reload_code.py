"""A reload brings new code, and code that does not start never replaces code that works."""

import os
import shutil
import signal
import site
import subprocess
import venv

import pytest

from tests.harness.scripts import (
    SYNTAX_ERROR,
    begin_held_request,
    point,
    reload,
    replace_workers,
    templates,
    version_of,
    wait_until_gone,
    wait_until_held,
    wait_until_settled,
    write_app,
)
from tests.harness.server import FPM
from tests.harness.traffic import Traffic
from tests.harness.waiting import PATIENCE, wait_until


@pytest.mark.parametrize("gateway", ["wsgi", "asgi"])
def test_a_good_reload_and_a_broken_one_lose_no_post(serve, folder, gateway):
    write_app(folder)
    server = serve(f"app:{gateway}", "-w", 4)
    server.allows_tracebacks = True

    with Traffic(server.address, rate=300) as traffic:
        traffic.wait_for_more(30)
        write_app(folder, "time.sleep(1)", version="2")
        good = server.command("reload")
        write_app(folder, "time.sleep(1); raise KeyError('no such setting')", version="3")
        broken = server.command("reload")
        traffic.wait_for_more(30)

    traffic.assert_each_ran_once(folder)
    assert good.returncode == 0
    assert "www: loading generation 2" in good.stdout
    assert "www: 4 of 4 worker(s) on generation 2" in good.stdout
    assert broken.returncode == 1
    assert 'app.py", line 4' in broken.stderr
    assert "KeyError: 'no such setting'" in broken.stderr
    assert {each.header("x-version") for each in traffic.answered.values()} == {"1", "2"}
    assert version_of(server) == "2"
    wait_until(lambda: len(templates(server)) == 1, "the other templates to exit")


def test_hup_and_usr2_reload_even_an_edit_that_keeps_the_size_and_the_second(serve, folder):
    def deploy(version):
        write_app(folder, version=version)
        os.utime(folder / "app.py", (second, second))

    second = int(os.stat(folder).st_mtime) + 60  # so that a slow start is still "that second"
    deploy("1")
    server = serve("app:wsgi", "-w", 2, environ={"PYTHONDONTWRITEBYTECODE": ""})
    for version, number in (("2", signal.SIGHUP), ("3", signal.SIGUSR2)):
        old = server.workers()
        deploy(version)
        server.signal(number)
        wait_until_gone(server, old)
        assert version_of(server) == version


@pytest.mark.parametrize("gateway, preload", [("wsgi", "auto"), ("asgi", "auto"), ("wsgi", "no")])
def test_no_kind_of_failed_start_displaces_a_worker(serve, folder, gateway, preload):
    write_app(folder)
    server = serve(f"app:{gateway}", "-w", 2, warmup=["/ready"], preload=preload)
    server.allows_tracebacks = True
    workers = server.workers()
    failures = {
        SYNTAX_ERROR: "SyntaxError",
        "sys.exit('no licence')": "SystemExit: no licence",
        "os._exit(3)": "exited with code 3",
        "os.kill(os.getpid(), 9)": "killed by signal 9",
        "def get_ready(): raise OSError('cold')": "warmup[] = /ready gave status 500",
    }
    if gateway == "asgi":
        failures["def startup(): raise OSError('no database')"] = "startup failed: no database"

    for code, explanation in failures.items():
        write_app(folder, code, version="2")
        assert explanation in reload(server)
        assert (server.workers(), version_of(server)) == (workers, "1")

    assert len(server.events("rollback")) == len(failures)
    wait_until(lambda: len(server.descendants()) == 3, "the failed generations to go")
    write_app(folder, version="3")
    assert reload(server) is None
    wait_until_gone(server, workers)
    assert version_of(server) == "3"


@pytest.mark.parametrize("code", ["hold('never')", "def startup(): hold('never')"])
def test_a_start_that_hangs_is_rolled_back(serve, folder, code):
    write_app(folder)
    (folder / "pool.conf").write_text("[www]\napp = app:asgi\n")
    server = serve("-y", "pool.conf", "-R", "-w", 1)
    write_app(folder, code, version="2")
    (folder / "pool.conf").write_text("[www]\napp = app:asgi\npm.start_timeout = 1\n")

    assert "pm.start_timeout" in reload(server)
    assert version_of(server) == "1"
    wait_until(lambda: len(server.descendants()) == 2, "the failed generation to go")


def test_after_a_broken_reload_a_killed_workers_successor_has_the_old_code(serve, folder):
    write_app(folder)
    server = serve("app:wsgi", "-w", 1)
    write_app(folder, SYNTAX_ERROR, version="2")
    assert "SyntaxError" in reload(server)

    [worker] = server.workers()
    os.kill(worker, signal.SIGKILL)
    wait_until_gone(server, [worker])

    assert version_of(server) == "1"


def test_without_preloading_a_worker_stays_until_a_successor_can_start(serve, folder):
    write_app(folder)
    server = serve("app:wsgi", "-w", 1, preload="no", pm__restart_backoff="50ms")
    workers = server.workers()
    write_app(folder, SYNTAX_ERROR)
    server.admin.order("/admin/recycle")
    server.wait_for_events("backoff", 2)
    assert (server.workers(), version_of(server)) == (workers, "1")

    write_app(folder)
    wait_until_gone(server, workers)


@pytest.mark.parametrize("preload", ["yes", "no"])
def test_a_lone_worker_serves_on_through_a_slow_import(serve, folder, preload):
    write_app(folder, "if (FOLDER / 'slow').exists(): hold('import')")
    server = serve("app:wsgi", "-w", 1, "--max-requests", 5, preload=preload)
    (folder / "slow").touch()
    with Traffic(server.address, connections=2, rate=300) as traffic:
        server.signal(signal.SIGHUP)
        wait_until_held(folder, "import")
        traffic.wait_for_more(50)
        (folder / "import").touch()
        server.wait_for_log("reloaded")
        traffic.wait_for_more(20)
    traffic.assert_each_ran_once(folder)


@pytest.mark.parametrize("stage", ["hold('second')", "def startup(): hold('second')"])
def test_a_reload_during_a_reload_ends_on_the_newest_code(serve, folder, cleanup, stage):
    write_app(folder)
    server = serve("app:asgi", "-w", 2)
    write_app(folder, stage, version="2")
    first = subprocess.Popen([*FPM, "reload", "--pid", str(server.pid)])
    cleanup.callback(first.kill)
    wait_until_held(folder, "second")

    write_app(folder, version="3")
    assert reload(server) is None

    assert first.wait(PATIENCE) == 0
    wait_until(lambda: len(server.descendants()) == 3, "the other generations to go")
    assert version_of(server) == "3"


def test_a_reload_overtakes_one_that_has_replaced_some_workers(serve, folder):
    write_app(folder)
    server = serve("app:asgi", "-w", 3)
    write_app(folder, "def startup(): is_first('one') or hold('rest')", version="2")
    server.signal(signal.SIGHUP)
    wait_until_held(folder, "rest")

    write_app(folder, version="3")
    server.signal(signal.SIGHUP)
    wait_until(lambda: server.status()["generation"] == 3, "generation 3")

    server.wait_for_log("reloaded", 2)
    wait_until(lambda: len(server.descendants()) == 4, "the other generations to go")
    assert {worker["generation"] for worker in server.status()["workers"]} == {3}


def test_a_reload_that_starts_only_some_workers_says_so_and_keeps_trying(serve, folder):
    write_app(folder)
    server = serve("app:asgi", "-w", 2, pm__restart_backoff="50ms")
    code = "def startup(): assert is_first('one') or (FOLDER / 'room').exists(), 'too many clients'"
    write_app(folder, code, version="2")

    error = reload(server)

    assert "too many clients" in error
    assert "1 worker(s) keep the old code" in error
    assert len(server.workers()) == 2
    (folder / "room").touch()
    wait_until_settled(server)
    assert version_of(server) == "2"


def test_old_code_finishes_its_request_after_the_reload_has_ended(serve, folder, cleanup):
    write_app(folder)
    server = serve("app:wsgi", "-w", 1)
    slow = begin_held_request(server, "slow", cleanup)
    write_app(folder, version="2")

    assert reload(server) is None

    assert version_of(server) == "2"
    (folder / "slow").touch()
    assert slow.receive().header("x-version") == "1"
    assert slow.get().header("x-version") == "2"


@pytest.mark.parametrize("preload", ["auto", "no"])
def test_a_current_link_is_followed_at_a_reload_and_only_then(serve, folder, preload):
    current = folder / "current"
    for version in "12":
        write_app(folder / version, "def get_late(): import late; return late.X", version)
        (folder / version / "late.py").write_text(f"X = {version}")
    point(current, "1")
    server = serve(
        "app:wsgi", "-w", 1, preload=preload, popen={"cwd": current}, environ={"PWD": str(current)}
    )

    point(current, "2")
    replace_workers(server)
    assert (version_of(server), server.get("/late").text) == ("1", "1")

    assert reload(server) is None
    shutil.rmtree(folder / "1")
    replace_workers(server)
    assert (version_of(server), server.get("/late").text) == ("2", "2")
    assert reload(server) is None  # though the master's own folder has gone


USES_LIBRARY = "import library\ndef get_library(): return library.NAME"


def make_virtualenv(path, library):
    venv.create(path, symlinks=True)
    [packages] = path.glob("lib/*/site-packages")
    (packages / "fpm.pth").write_text("\n".join(site.getsitepackages()))
    (packages / "library.py").write_text(f"NAME = {library!r}")


def test_a_virtualenv_inside_the_release_changes_with_it(serve, folder):
    current = folder / "current"
    for name in ("old", "new"):
        write_app(folder / name, USES_LIBRARY)
        make_virtualenv(folder / name / ".venv", name)
    point(current, "old")
    command = (folder / "old/.venv/bin/python", "-m", "fpm")
    server = serve("app:wsgi", "-w", 1, "--chdir", current, command=command)

    point(current, "new")
    assert reload(server) is None

    wait_until_settled(server)
    assert server.get("/library").text == "new"


def test_a_changed_virtualenv_is_picked_up(serve, folder):
    venv.create(folder / "empty", symlinks=True)
    for name in ("old", "new"):
        make_virtualenv(folder / name, name)
    write_app(folder, USES_LIBRARY)
    point(folder / "venv", "old")
    server = serve("app:wsgi", "-w", 1, python=folder / "venv")
    server.allows_tracebacks = True
    assert server.get("/library").text == "old"

    point(folder / "venv", "empty")
    assert "is this version of fpm installed" in reload(server)
    point(folder / "venv", "new")
    assert reload(server) is None

    wait_until_settled(server)
    assert server.get("/library").text == "new"
