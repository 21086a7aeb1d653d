"""php-fpm's flags, the pid file, systemd's protocols, and the pool file that fpm ships."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess

import psutil
import pytest

from tests.harness import accounts
from tests.harness.clients import connect
from tests.harness.server import FPM, ROOT, is_alive, run_fpm
from tests.harness.waiting import PATIENCE, wait_until

installation = accounts.installation

POOL = """
pid = file.pid
error_log = error.log
daemonize = yes
[www]
app = examples.hello
listen = www.sock
pm.max_children = 1
"""


@pytest.fixture
def options(folder):
    """Those of a pool file whose relative paths start from `prefix/`."""
    (folder / "prefix").mkdir()
    (folder / "pool.conf").write_text(POOL)
    return "-R", "-y", folder / "pool.conf", "-p", folder / "prefix", "--chdir", ROOT


def hello_from(address):
    with connect(address) as client:
        return client.get("/").text.startswith("Hello")


def daemon_of(pid_file, cleanup):
    daemon = psutil.Process(int(pid_file.read_text()))
    cleanup.callback(lambda: is_alive(daemon) and daemon.kill())
    return daemon


def test_a_daemon_is_ready_when_the_command_returns(folder, options, cleanup):
    prefix = folder / "prefix"
    started = run_fpm("serve", *options, "-o", "daemonize=no", "-D", "-g", folder / "option.pid")
    assert (started.returncode, started.stderr) == (0, "")
    daemon = daemon_of(folder / "option.pid", cleanup)
    assert "ready to handle connections" in (prefix / "error.log").read_text()
    assert os.getsid(daemon.pid) == daemon.pid
    assert hello_from(f"unix:{prefix}/www.sock")

    second = run_fpm("serve", *options, "-g", folder / "option.pid", "-b", folder / "other.sock")
    assert second.returncode == 78
    assert f"already running with pid {daemon.pid}" in second.stderr
    assert not (folder / "other.sock").exists()

    assert run_fpm("reload", "--pid", daemon.pid).returncode == 0
    assert hello_from(f"unix:{prefix}/www.sock")
    assert run_fpm("stop", "--pid", daemon.pid).returncode == 0
    assert not is_alive(daemon)
    assert os.listdir(prefix) == ["error.log"]
    assert not (folder / "option.pid").exists()


def test_a_daemon_that_cannot_start_tells_the_terminal(folder, options):
    result = run_fpm("serve", *options, "-o", "app=absent")
    assert result.returncode == 1
    assert "no module 'absent'" in result.stderr
    assert os.listdir(folder / "prefix") == ["error.log"]


def test_a_daemon_with_no_log_file_says_that_its_log_ends(folder, options, cleanup):
    result = run_fpm("serve", *options, "-O")
    daemon_of(folder / "prefix/file.pid", cleanup).terminate()
    wait_until(lambda: not os.listdir(folder / "prefix"), "the daemon to stop")
    assert "set error_log" in result.stderr


def test_a_daemon_keeps_logging_to_a_redirected_stderr(folder, options, cleanup):
    log = folder / "stderr"
    with log.open("w") as stderr:
        subprocess.run([*FPM, "serve", *options, "-O"], stderr=stderr, check=True)
    daemon = daemon_of(folder / "prefix/file.pid", cleanup)
    daemon.send_signal(signal.SIGHUP)
    wait_until(lambda: "NOTICE: reloaded" in log.read_text())
    daemon.terminate()
    wait_until(lambda: "NOTICE: stopped" in log.read_text() and not is_alive(daemon))


def test_flags_keep_it_in_the_foreground_and_its_log_on_stderr(serve, folder, options):
    (folder / "prefix/file.pid").write_text("1\n")  # stale, and its number is in use
    server = serve(*options, "-F", "-O", listen=None)
    assert (folder / "prefix/file.pid").read_text() == f"{server.pid}\n"
    assert server.stop() == 0
    assert not os.listdir(folder / "prefix")


def test_a_test_of_the_settings_makes_nothing_and_a_dump_gives_origins(folder, options):
    tested = run_fpm("serve", *options, "-t")
    assert (tested.returncode, tested.stdout) == (0, "")
    dumped = run_fpm("check", *options, "--dump", "--timeout", "5")
    assert re.search(rf"(?m)^pm.max_children = 1 +; {folder}/pool.conf:8$", dumped.stdout)
    assert re.search(r"(?m)^timeout = 5s +; --timeout$", dumped.stdout)
    assert run_fpm("serve", *options, "-tt", "--timeout", "5").stdout == dumped.stdout
    assert run_fpm("serve", *options, "-t", "-o", "pm=statik").returncode == 78
    assert run_fpm("serve", *options, "-t", "-o", "app=absent").returncode == 1
    assert not os.listdir(folder / "prefix")


def test_a_pool_files_variables_reach_the_app_whatever_the_masters_locale(serve, folder):
    (folder / "pool.conf").write_text("[www]\nenv[NAME] = Zoë\n", "utf-8")
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    server = serve("tests.apps.insider:wsgi", "-Ry", "pool.conf", "-w", 1, environ=ascii_only)
    assert json.loads(server.get("/").body)["environ"]["NAME"] == "Zoë"


def test_systemd_is_told_each_change_of_state(serve, folder, cleanup):
    manager = cleanup.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
    manager.bind(str(folder / "notify"))
    manager.settimeout(PATIENCE)

    def hear(pattern):
        while not re.fullmatch(pattern, message := manager.recv(1000).decode()):
            assert message.startswith(("WATCHDOG=1", "STATUS=")), message

    (folder / "pool.conf").write_text("[www]\n")
    server = serve(
        *("tests.apps.insider:wsgi", "-w", 1, "-Ry", "pool.conf", "-o", "clear_env=no"),
        environ={"NOTIFY_SOCKET": str(folder / "notify"), "WATCHDOG_USEC": "100000"},
        systemd_interval="50ms",
        wait=False,
    )
    hear(f"READY=1\nMAINPID={server.pid}")
    assert not re.search("NOTIFY_SOCKET|WATCHDOG", server.wait_until_ready().get("/").text)
    hear("STATUS=Processes active: 0, idle: 1, Requests: 1, queued: 0")
    for _ in range(3):
        hear("WATCHDOG=1")
    for settings in ("[www]\n", "[www]\npm = broken\n"):
        (folder / "pool.conf").write_text(settings)
        server.signal(signal.SIGUSR2)
        hear(r"RELOADING=1\nMONOTONIC_USEC=\d+")
        hear("READY=1")
    server.signal(signal.SIGTERM)
    hear("STOPPING=1")
    assert server.wait() == 0


def test_an_activated_socket_keeps_requests_through_a_restart(serve, folder, cleanup):
    path = folder / "activated.sock"
    listener = cleanup.enter_context(socket.create_server(str(path), family=socket.AF_UNIX))
    # As systemd does: the socket is descriptor 3, and LISTEN_PID is the pid of the service.
    script = f'LISTEN_PID=$$ LISTEN_FDS=1 exec "$@" 3<&{listener.fileno()}'
    for listen in (None, str(path)):
        with connect(f"unix:{path}") as early:
            early.send("GET", "/")
            server = serve(
                *("examples.hello", "-w", 1),
                listen=listen,
                command=("bash", "-c", script, "bash", *FPM),
                popen={"pass_fds": [listener.fileno()]},
            )
            assert early.receive().status == 200
        assert server.addresses() == [f"unix:{path}"]
        list(server.admin.reload(None))
        assert hello_from(f"unix:{path}")
        assert server.stop() == 0


@accounts.needs("systemd-analyze")
def test_systemd_accepts_the_unit_files(folder):
    for unit in (ROOT / "examples/systemd").iterdir():
        (folder / unit.name).write_text(unit.read_text().replace("/opt/fpm/bin/fpm", "/bin/true"))
    command = ["systemd-analyze", "verify", folder / "fpm.service", folder / "fpm.socket"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, re.findall(".*fpm.*", result.stderr)) == (0, [])


# With a network of its own, port 8000 is free and no other test's master can be seen.
LOOPBACK_UP = (
    "import fcntl, os, socket, struct, sys;"
    "fcntl.ioctl(socket.socket(), 0x8914, struct.pack('16sH22x', b'lo', 1));"  # SIOCSIFFLAGS
    "os.execvp(sys.argv[1], sys.argv[1:])"
)
FETCH = "import urllib.request as r; print(r.urlopen('http://127.0.0.1:8000').read().decode())"


@accounts.needs_root
@pytest.mark.parametrize("user", ["root", "nobody"])
def test_the_shipped_pool_serves_and_commands_find_it_unaided(installation, serve, folder, user):
    for name in ("conf.d", "examples"):
        shutil.copytree(ROOT / name, folder / name)
    subprocess.run(["chmod", "-R", "a+rX", folder], check=True)
    become = () if user == "root" else accounts.as_user("nobody", "nogroup")
    private = (*accounts.unshare("--net"), installation.python, "-c", LOOPBACK_UP)
    server = serve(
        *("--config", "conf.d/", *["-R"] * (user == "root")),
        listen=None,
        command=(*private, *become, *installation.command),
        event_log="",
    )

    def run(*command):
        inside = ("nsenter", f"--net=/proc/{server.pid}/ns/net", *command)
        return subprocess.run(inside, env={"PATH": os.defpath}, capture_output=True, text=True)

    assert run(installation.python, "-c", FETCH).stdout.startswith("Hello")
    assert '"requests_total": 1' in run(*become, *installation.command, "status", "--json").stdout
    stranger = run(*accounts.as_user("daemon", "daemon"), *installation.command, "stop")
    assert (stranger.returncode, stranger.stdout) == (1, "")
    assert f"only its own user and root may command fpm: found pid {server.pid}" in stranger.stderr
    assert run(*installation.command, "stop").stdout == "Stopped.\n"
    assert server.wait() == 0
    assert not re.search("WARNING|ERROR", server.log)
