"""Naming the app, the mistakes of a first start, and the process that the app finds itself in."""

import json
import os
import socket
import subprocess
import sys

import psutil
import pytest

from tests.harness.server import ROOT, run_fpm

HELLO = """
def application(environ, start_response):
    start_response("200 OK", [])
    return [b"hello"]
"""

PROBE = """
import json, os, signal, subprocess, sys, time
import neighbour

def output(*command):
    return subprocess.check_output(command, close_fds=False, text=True).split()

def look():
    if (forked := os.fork()) == 0:
        time.sleep(60)
        os._exit(0)
    os.kill(forked, signal.SIGTERM)
    sleeper = subprocess.Popen(["sleep", "60"])
    sleeper.terminate()
    names = ["SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGCHLD", "SIGALRM"]
    return {
        "path": sys.path[0],
        "descriptors": output("ls", "/proc/self/fd"),
        "signals": output("grep", "-E", "Sig(Blk|Ign)", "/proc/self/status"),
        "forked": os.waitstatus_to_exitcode(os.waitpid(forked, 0)[1]),
        "exit codes": [subprocess.call(["sh", "-c", "exit 3"]), sleeper.wait()],
        "handled": [n for n in names if signal.getsignal(getattr(signal, n)) != signal.SIG_DFL],
    }

AT_IMPORT = look()

def wsgi(environ, start_response):
    start_response("200 OK", [])
    return [json.dumps([AT_IMPORT, look()]).encode()]

async def asgi(scope, receive, send):
    await send({"type": "http.response.start", "status": 200})
    await send({"type": "http.response.body", "body": json.dumps([AT_IMPORT, look()]).encode()})
"""


def run_in(folder, *words):
    """Run fpm to its end, and see that it leaves no process behind."""
    environ = {"PYTHONPATH": str(ROOT), "PWD": str(folder)}
    result = run_fpm(*words, cwd=folder, env=os.environ | environ)
    left = [p for p in psutil.process_iter(["cwd", "cmdline"]) if p.info["cwd"] == str(folder)]
    assert not [process.info for process in left]
    return result


@pytest.mark.parametrize(
    ("words", "code", "cause"),
    [
        ([], 2, "name an APP"),
        (["absent:app"], 1, "there is no module 'absent'"),
        (["hello:aplication"], 1, "did you mean 'application'?"),
        (["broken"], 1, "No module named 'not_installed'"),
        (["broken", "-o", "preload=no"], 1, "No module named 'not_installed'"),
        (["quitter"], 1, "SystemExit: SECRET_KEY is not set"),
        (["hello", "--workers", "many"], 78, "'many'"),
        (["hello", "-o", "pm.max_request=5"], 78, "pm.max_requests"),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, list) else "",
)
def test_a_failed_start_gives_its_cause_once_and_leaves_nothing(folder, words, code, cause):
    (folder / "hello.py").write_text(HELLO)
    (folder / "broken.py").write_text("import not_installed")
    (folder / "quitter.py").write_text("raise SystemExit('SECRET_KEY is not set')")
    result = run_in(folder, "serve", "--listen", folder / "app.sock", "--pid", "pid", *words)
    assert (result.returncode, result.stderr.count(cause)) == (code, 1)
    assert len(result.stderr.splitlines()) < 12, result.stderr
    assert f"{ROOT}/fpm/" not in result.stderr
    assert not (folder / "app.sock").exists() and not (folder / "pid").exists()


@pytest.mark.parametrize("name", ["email", "websockets"])
def test_a_module_that_hides_a_library_of_asgi_is_named(folder, name):
    (folder / f"{name}.py").touch()
    (folder / "hello.py").write_text("async def app(scope, receive, send): pass")
    result = run_in(folder, "check", "hello")
    assert result.returncode == 1
    assert f"the project's own {name} hides a library" in result.stderr


def test_an_address_in_use_is_named_and_check_does_not_bind_it(folder):
    (folder / "hello.py").write_text(HELLO)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        options = ["hello", "--listen", folder / "app.sock", "--listen", address]
        served, checked = (run_in(folder, command, *options) for command in ("serve", "check"))
    assert served.returncode == 78
    assert address in served.stderr and "in use" in served.stderr
    assert len(served.stderr.splitlines()) == 1
    assert checked.returncode == 0
    assert not (folder / "app.sock").exists()


def test_a_wsgi_worker_does_without_asyncio_and_the_master_without_openssl(serve, folder):
    (folder / "hello.py").write_text(HELLO)
    server = serve("hello", "-w", 1)
    for pid, library in ((server.pid, "/_ssl."), (server.workers().pop(), "/_asyncio.")):
        assert not [each for each in psutil.Process(pid).memory_maps() if library in each.path]


def test_check_fails_as_serve_would(folder):
    (folder / "typo.py").write_text("def application(:\n")
    result = run_in(folder, "check", "typo")
    assert result.returncode == 1
    assert 'typo.py", line 1' in result.stderr and "SyntaxError" in result.stderr
    assert run_in(folder, "check", "typo", "--timeout", "soon").returncode == 78


@pytest.mark.parametrize("gateway", ["wsgi", "asgi"])
def test_the_app_finds_an_ordinary_process(serve, folder, gateway):
    (folder / "site").mkdir()
    (folder / "site/probe.py").write_text(PROBE)
    (folder / "site/neighbour.py").touch()
    # A supervisor's leftovers must not reach the app: nohup ignores HUP, and a shell's & QUIT.
    careless = ("sh", "-c", 'trap "" HUP QUIT; exec 7</dev/null "$@"', "sh", sys.executable)
    server = serve(
        *(f"probe:{gateway}", "-w", 1, "--chdir", "site", "--access-log", folder / "access.log"),
        command=(*careless, "-m", "fpm"),
    )
    ordinary = ["env", "--default-signal", "grep", "SigIgn", "/proc/self/status"]
    clean = subprocess.check_output(ordinary, text=True)
    expected = {
        "path": str(folder / "site"),
        "descriptors": ["0", "1", "2", "3"],  # the last is the listing's own
        "signals": ["SigBlk:", "0" * 16, *clean.split()],
        "forked": -15,
        "exit codes": [3, -15],
        "handled": [],
    }
    in_a_worker = expected | {"handled": ["SIGTERM"]}  # which asks for its replacement
    assert json.loads(server.get().body) == [expected, in_a_worker]
