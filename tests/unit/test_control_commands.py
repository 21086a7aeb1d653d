import json
import os
import pty
import select
import socket
import subprocess
import sys
import termios

import pytest
from rich.cells import cell_len

from fpm.cli.readings import Reading
from fpm.cli.views import duration, pool_lines, screen_lines
from fpm.ipc.snapshot import Histogram
from fpm.report.runtime import Usage
from fpm.system.control_socket import (
    Master,
    NoMasterError,
    bind_control_socket,
    choose_master,
    find_master,
)
from tests.unit.fake_master import ROOT, fake_master, make_pool, make_worker

NOBODY = 65534
COMMANDS = "import click, fpm.cli.control as c; click.Group(commands=c.COMMANDS)()"
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")


def start(pid, *words, **options):
    command = [sys.executable, "-c", COMMANDS, *words, "--pid", str(pid)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "stdin": subprocess.DEVNULL}
    return subprocess.Popen(command, text=True, **{"env": {}} | pipes | options)


def run(pid, *words, **options):
    with start(pid, *words, **options) as command:
        out, err = command.communicate()
    return command.returncode, out, err


@pytest.fixture
def master():
    with fake_master() as master:
        yield master


@pytest.mark.parametrize("words", [["status"], ["top", "-n", "2", "-d", "0.1"]])
def test_a_pipe_gets_plain_text_in_80_columns(master, words):
    code, out, _ = run(master.pid, *words)
    assert code == 0
    assert "1 starting, 1 idle, 1 busy, 1 draining" in out
    assert r"1.5s GET /[red]\x1b[2J" in out
    assert all(line.isprintable() and cell_len(line) <= 80 for line in out.splitlines())


def test_status_survives_an_ascii_terminal(master):
    assert run(master.pid, "status", env={"PYTHONIOENCODING": "ascii"})[0] == 0


def test_status_as_json_has_each_pool_with_its_workers(master):
    [pool] = json.loads(run(master.pid, "status", "--json")[1])["pools"]
    assert (pool["requests_total"], [w["slot"] for w in pool["workers"]]) == (100, [0, 1, 2, 2])


def test_top_leaves_at_q_and_restores_the_terminal(master):
    ours, theirs = pty.openpty()
    before = termios.tcgetattr(theirs)
    with start(master.pid, "top", stdin=theirs, stdout=theirs, env={"TERM": "xterm"}) as top:
        seen = b""
        while b"/report" not in seen:
            seen += os.read(ours, 4096)
        os.write(ours, b"q")
        assert top.wait() == 0
    assert termios.tcgetattr(theirs) == before
    os.close(ours)
    os.close(theirs)


def test_stacks_are_printed_whole_and_as_text(master):
    lines = run(master.pid, "stacks")[1].splitlines()
    assert lines[0] == "pool www, slot 1, pid 4242"
    assert r"GET /[red]\x1b[2J\x9b\n\u202e" in lines[1]
    assert lines[1].endswith("xxx for 12s")
    assert lines[2] == "    query() /srv/[b]/db.py:7"
    assert lines[3].endswith("deep/views.py:42")


@pytest.mark.parametrize(
    ("words", "order"),
    [
        (["scale", "6"], ["scale", None, 6]),
        (["scale", "api", "6"], ["scale", "api", 6]),
        (["recycle"], ["recycle", None, None]),
        (["recycle", "api", "--slot", "0"], ["recycle", "api", 0]),
        (["reload"], ["reload", None]),
    ],
)
def test_an_order_reaches_the_master(master, words, order):
    assert run(master.pid, *words)[0] == 0
    assert master.next_order() == order


def test_mistakes_have_their_exit_codes(master):
    assert run(master.pid, "scale", "missing", "2") == (1, "", "Error: no pool is named missing\n")
    assert run(master.pid, "scale", "many")[0] == run(master.pid, "scale")[0] == 2
    with pytest.raises(NoMasterError, match="no fpm master with pid"):
        find_master(2**22 + 1)


def test_a_failed_reload_exits_1_with_the_traceback(master):
    code, out, err = run(master.pid, "reload", "broken")
    assert (code, out) == (1, "loading\n")
    assert err.endswith("last):\n  File \\x1b[31mapp.py\nSyntaxError: bad\n")


def test_a_reload_shows_progress_and_fails_if_the_master_dies(master):
    with start(master.pid, "reload", "slow") as reload:
        assert reload.stdout.readline() == "loading\n"
        master.process.kill()
        assert reload.wait() == 1
        assert "lost the connection" in reload.stderr.read()


def test_stop_waits_for_the_master_to_exit(master):
    with start(master.pid, "stop") as stop:
        assert master.next_order() == ["stop", None]
        assert run(master.pid, "status")[0] == 0
        assert select.select([stop.stdout], [], [], 0)[0] == []
        master.proceed()
        assert stop.wait() == 0
        assert master.process.poll() == 0


def test_a_name_that_claims_another_pid_is_ignored(master):
    with bind_control_socket() as own, socket.socket(socket.AF_UNIX) as impostor:
        prefix, _, suffix = own.getsockname().decode().rsplit("/", 2)
        impostor.bind(f"{prefix}/{master.pid}/{suffix}")
        impostor.listen()
        assert suffix not in find_master(master.pid).name


def test_the_choice_among_masters():
    roots, mine, theirs = Master("a", 1, 0), Master("b", 2, 1000), Master("c", 3, 1001)
    assert choose_master([roots, mine, theirs], None, 1000) == mine
    assert choose_master([roots, mine], None, 0) == roots
    assert choose_master([theirs], None, 0) == theirs
    with pytest.raises(NoMasterError, match=r"--pid: pid 2 .*, pid 3 "):
        choose_master([theirs, mine], None, 0)
    with pytest.raises(NoMasterError, match=r"only its own user and root.*pid 1 \(root\)"):
        choose_master([roots], None, 1000)


@needs_root
def test_root_may_command_another_users_master():
    with fake_master(uid=NOBODY) as master:
        assert run(master.pid, "scale", "2")[0] == 0


@needs_root
def test_the_control_socket_tells_another_user_nothing(master):
    script = f"""
import contextlib, os
from fpm.system.control_socket import find_master
master = find_master({master.pid})
os.setuid({NOBODY})
answer = b""
with master.connect() as sock, contextlib.suppress(ConnectionError):
    sock.sendall(b"GET /admin/workers HTTP/1.0\\r\\nAuthorization: Bearer secret\\r\\n\\r\\n")
    answer = sock.recv(100)
print(answer)
"""
    assert subprocess.check_output([sys.executable, "-c", script]) == b"b''\n"


def test_a_command_finds_only_the_master_of_its_own_pid_namespace(master):
    unshare = ["unshare", "--map-root-user", "--pid", "--fork", "--kill-child"]
    if subprocess.run([*unshare, "true"], capture_output=True).returncode:
        pytest.skip("this user may not create namespaces")
    script = f"""
import subprocess, sys
from tests.unit.fake_master import fake_master
with fake_master() as master:
    subprocess.run([sys.executable, "-c", {COMMANDS!r}, "scale", "5"], check=True)
    print(master.next_order())
"""
    out = subprocess.check_output([*unshare, sys.executable, "-c", script], cwd=ROOT, text=True)
    assert out.endswith("['scale', None, 5]\n")


def test_top_shows_what_happened_between_readings():
    def reading(uptime, requests, cpu, latency):
        workers = [make_worker(0, pid=7)]
        pool = make_pool(responses={"2xx": requests}, latency=latency, workers=workers)
        return Reading(pool, {7: Usage(50 * 2**20, cpu)}, uptime)

    old, recent = make_pool().latency, Histogram()
    recent.observe(2.0)
    lines = pool_lines([reading(100, 1000, 10.0, old), reading(102, 1100, 11.0, old + recent)])
    text = "\n".join(line.plain for line in lines)
    assert "50/s in the last 2.0s" in text
    assert "p50 1.8s" in text
    assert "50M    50%" in text


def test_a_short_screen_keeps_the_workers_that_matter():
    workers = [make_worker(slot, pid=slot, request=None) for slot in range(20)]
    workers[12] = make_worker(12, "starting", pid=12)
    workers[17] = make_worker(17, "busy", pid=17)
    reading = Reading(make_pool(workers=workers), dict.fromkeys(range(20), Usage(None, None)), 1)
    *_, starting, busy, rest = (line.plain for line in pool_lines([reading], max_rows=3))
    assert (starting.split()[0], busy.split()[0]) == ("12", "17")
    assert rest.startswith("and 18 more")


def test_pools_share_the_screen_by_their_need():
    def history(size):
        pool = make_pool(workers=[make_worker(slot, pid=slot) for slot in range(size)])
        return [Reading(pool, dict.fromkeys(range(size), Usage(None, 0)), 1)]

    lines = [line.plain for line in screen_lines([history(20), history(0)], 24)]
    assert len(lines) == 24
    assert "and 11 more; fpm status lists all" in lines
    assert "0.00s" in lines[7]
    lines = [line.plain for line in screen_lines([history(2)] * 5, 24)]
    assert len(lines) == 24 and "does not fit" in lines[-1]


def test_durations_fit_their_column():
    seconds = (0, 0.0042, 0.9999, 75, 600, 10_000, 10**7)
    assert list(map(duration, seconds)) == ["0.0ms", "4.2ms", "1.0s", "75s", "10m", "2.8h", "116d"]
