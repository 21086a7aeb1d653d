"""systemd's protocols, daemon mode and the pid file."""

import os
import socket
import subprocess
import sys
import uuid

import pytest

from fpm.system import systemd
from fpm.system.daemon import PidFile, PidFileError


@pytest.fixture(autouse=True)
def no_real_manager(monkeypatch):
    for name in systemd.VARIABLES:
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def manager(monkeypatch):
    name = f"fpm-test-{uuid.uuid4()}"
    monkeypatch.setenv("NOTIFY_SOCKET", f"@{name}")
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sock:
        sock.bind(f"\0{name}")
        yield sock


def test_notify_sends_one_line_a_field(manager):
    systemd.notify(ready=1, STATUS="two\nSTOPPING=1")
    assert manager.recv(100) == b"READY=1\nSTATUS=two STOPPING=1"


def test_notify_survives_a_manager_that_stalls_or_goes(manager):
    for _ in range(2000):
        systemd.notify(watchdog=1)
    assert manager.recv(100) == b"WATCHDOG=1"
    manager.close()
    systemd.notify(watchdog=1)


def test_variables_count_only_for_the_process_they_name(monkeypatch):
    assert (systemd.watchdog_interval(), systemd.activated_descriptors()) == (None, [])
    monkeypatch.setenv("WATCHDOG_USEC", "30000000")
    monkeypatch.setenv("LISTEN_FDS", "2")
    for pid, expected in [(os.getpid(), (15, [3, 4])), (os.getpid() + 1, (None, []))]:
        monkeypatch.setenv("WATCHDOG_PID", str(pid))
        monkeypatch.setenv("LISTEN_PID", str(pid))
        assert (systemd.watchdog_interval(), systemd.activated_descriptors()) == expected


def start_daemon(script, **options):
    prelude = "import os, sys\nfrom fpm.system.daemon import daemonize\nreport = daemonize()\n"
    command = [sys.executable, "-c", prelude + script]
    return subprocess.run(command, capture_output=True, text=True, timeout=60, **options)


def test_a_ready_daemon_lets_go_of_its_caller():
    ours, theirs = socket.socketpair()
    script = f"""
log = os.dup(2)
print("starting")
report(0)
os.write(log, b"unseen")
os.read({theirs.fileno()}, 1)
os.write({theirs.fileno()}, b"%d" % (os.getsid(0) == os.getpid()))
"""
    with ours, theirs:
        result = start_daemon(script, pass_fds=[theirs.fileno()])
        assert (result.returncode, result.stdout, result.stderr) == (0, "starting\n", "")
        ours.sendall(b"?")
        assert ours.recv(1) == b"1"


@pytest.mark.parametrize(
    ("ending", "code"), [("report(78)", 78), ("sys.exit(3)", 3), ("os.kill(os.getpid(), 9)", 137)]
)
def test_a_failed_start_reaches_the_caller(ending, code):
    result = start_daemon(f"print('why', file=sys.stderr)\n{ending}")
    assert (result.returncode, result.stderr) == (code, "why\n")


def test_a_pid_file_is_refused_only_while_it_is_held(tmp_path):
    path = tmp_path / "fpm.pid"
    path.write_text("0000000001\n")  # left by a crash, and the pid has been reused
    first, second = PidFile(str(path)), PidFile(str(path))
    first.write()
    with pytest.raises(PidFileError, match=f"already running with pid {os.getpid()}"):
        second.write()
    second.remove()
    assert path.read_text() == f"{os.getpid()}\n"
    first.remove()
    assert not path.exists()


def test_a_pid_file_is_not_written_through_a_link(tmp_path):
    (tmp_path / "precious").write_text("kept")
    (tmp_path / "fpm.pid").symlink_to("precious")
    with pytest.raises(PidFileError, match="not a regular file"):
        PidFile(str(tmp_path / "fpm.pid")).write()
    assert (tmp_path / "precious").read_text() == "kept"
