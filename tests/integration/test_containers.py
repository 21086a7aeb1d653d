"""The surroundings that a container gives."""

import os
import shutil

import psutil
import pytest

from tests.harness.scripts import write_app
from tests.harness.server import FPM

needs_namespaces = pytest.mark.skipif(
    os.geteuid() != 0 or not shutil.which("unshare"), reason="needs root and unshare"
)


@needs_namespaces
def test_an_arbitrary_uid_with_no_home_and_a_read_only_folder_logs_no_error(serve, folder):
    site = folder / "site"
    write_app(site, "def get_who(): return os.getuid(), os.access('.', os.W_OK)")
    site.chmod(0o555)
    command = ("unshare", "--map-user=54321", "--map-group=54321", "env", "-u", "HOME", *FPM)
    options = {"command": command, "popen": {"cwd": site}, "environ": {"TMPDIR": str(site)}}
    pair = [serve("app:wsgi", "-w", 1, **options) for _ in range(2)]

    for server in pair:
        assert server.get("/who").text == "(54321, False)"
        assert server.workers() == {int(server.get().text)}
    for server in pair:
        assert server.stop() == 0
        assert all("NOTICE" in line for line in server.log.splitlines())


@needs_namespaces
def test_two_masters_that_are_both_pid_1_can_share_a_network(serve, folder, cleanup):
    """As two containers of one pod do."""
    command = ("unshare", "--pid", "--fork", "--mount-proc", "--kill-child", *FPM)
    pair = [serve("tests.apps.puppet:wsgi", "-w", 1, command=command) for _ in range(2)]
    for server in pair:
        cleanup.callback(server.wait)
        cleanup.callback(psutil.Process(server.pid).children()[0].terminate)
    for server in pair:
        assert server.get().status == 200
        assert all("NOTICE" in line for line in server.log.splitlines())


def test_the_default_size_follows_the_cpus_that_it_may_use(serve):
    one_cpu = {"preexec_fn": lambda: os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])}
    assert len(serve("tests.apps.puppet:wsgi", popen=one_cpu).workers()) == 3
    assert len(serve("tests.apps.puppet:asgi", popen=one_cpu).workers()) == 1


def test_a_live_socket_or_a_regular_file_is_an_error_and_is_left_alone(serve, folder):
    live = serve("tests.apps.puppet:wsgi", "-w", 1, listen=folder / "app.sock")
    (folder / "notes").write_text("mine")
    for name in ("app.sock", "notes"):
        intruder = serve("tests.apps.puppet:wsgi", listen=folder / name, wait=False)
        assert intruder.wait() == 78
        assert str(folder / name) in intruder.log
    assert live.get().status == 200
    assert (folder / "notes").read_text() == "mine"
