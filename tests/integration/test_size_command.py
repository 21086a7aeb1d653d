"""`fpm size` against real apps, and its connection advice against a real PostgreSQL."""

import os
import re
import signal
import subprocess

import psutil
import psycopg
import pytest

from fpm.system.control_socket import NoMasterError, find_master
from tests.harness.postgres import INITDB, Postgres
from tests.harness.server import FPM, ROOT, is_alive, run_fpm
from tests.harness.traffic import Traffic
from tests.harness.waiting import PATIENCE, wait_until

APP = """
import os, time

print("loading")
SHARED = b"s" * (60 << 20)
own = []

def application(environ, start_response):
    path, status = environ["PATH_INFO"], "200 OK"
    if not own:
        own.append(b"p" * (30 << 20))
    if path == "/compute":
        until = time.thread_time() + 0.002
        while time.thread_time() < until:
            pass
    elif path == "/wait":
        time.sleep(0.1)
    elif path == "/crash":
        os._exit(3)
    elif path == "/moved":
        status = "301 Moved Permanently"
    elif (environ["wsgi.url_scheme"], environ["HTTP_HOST"]) != ("https", "shop.test"):
        status = "400 Bad Request"
    start_response(status, [])
    return [b"ok"]
"""

# Each thread keeps a connection, as Django's do. Importing connects too, as many apps do.
DATABASE_APP = """
import os, threading, psycopg

psycopg.connect(os.environ["DSN"]).close()
local = threading.local()

def application(environ, start_response):
    if not hasattr(local, "connection"):
        local.connection = psycopg.connect(os.environ["DSN"], autocommit=True)
    local.connection.execute("select pg_sleep(0.05)")
    start_response("200 OK", [("X-Pid", str(os.getpid()))])
    return [environ["wsgi.input"].read()]
"""


@pytest.fixture
def environ(folder):
    (folder / "shop.py").write_text(APP)
    (folder / "tmp").mkdir()
    own = {"PYTHONPATH": ROOT, "PWD": folder, "TEST_FOLDER": folder, "TMPDIR": folder / "tmp"}
    yield os.environ | {name: str(value) for name, value in own.items()}
    assert not list((folder / "tmp").iterdir())


@pytest.fixture
def size(folder, environ):
    return lambda *words: run_fpm("size", *words, cwd=folder, env=environ)


def advised(done, directive="pm.max_children"):
    assert done.returncode == 0, done.stderr
    return int(re.search(rf"^{directive} = (\d+)$", done.stdout, re.MULTILINE)[1])


def reasoning(done, pattern):
    return [*map(int, re.search(pattern, done.stdout.replace("\n;  ", "")).groups())]


def test_a_cpu_bound_app_gets_about_a_worker_a_cpu_and_its_memory_is_told_apart(size):
    done = size("shop", "--url", "/compute")
    share, cpus = reasoning(done, r"spends (\d+)% .* keep (\d+) CPU")
    assert share > 60
    assert cpus < advised(done) <= 2 * cpus + 1
    shared, private = reasoning(done, r"(\d+) MiB shared .* and (\d+) MiB a worker")
    assert 30 <= private < 60 <= shared
    assert "loading" not in done.stdout


def test_a_waiting_app_gets_more_workers(size):
    done = size("shop", "--url", "/wait", "--url", "https://shop.test/", "--url", "/moved")
    share, cpus = reasoning(done, r"spends (\d+)% .* keep (\d+) CPU")
    assert share < 20
    assert advised(done) > 2 * cpus + 1
    assert "--url /moved gave a redirect" in done.stderr


def test_it_touches_nothing_of_the_real_pool(size, folder):
    real = folder / "real"
    real.mkdir()
    (folder / "pools.conf").write_text(
        f"[global]\npid = {real}/pid\nerror_log = {real}/error\nevent_log = {real}/events\n"
        f"admin.listen = {real}/admin.sock\ndaemonize = yes\n"
        f"[other]\napp = missing\nlisten = {real}/other.sock\n"
        f"[api]\napp = tests.apps.puppet:asgi\nlisten = fastcgi://{real}/api.sock\n"
        f"access.log = {real}/access\nslowlog = {real}/slow\npm.status_listen = {real}/s.sock\n"
        "listen.proxy_protocol = yes\npm = ondemand\npm.max_children = 9\npm.max_requests = 2\n"
    )
    untouched_since = real.stat().st_mtime_ns
    undecided = size("-R", "-y", "pools.conf")
    assert (undecided.returncode, "--pool: other, api" in undecided.stderr) == (2, True)
    done = size("-R", "-y", "pools.conf", "--pool", "api", "--url", "/")
    assert advised(done) > 1
    assert done.stdout.startswith("[api]\n; CPU: an ASGI worker")
    assert real.stat().st_mtime_ns == untouched_since


@pytest.mark.parametrize(
    ("words", "code", "complaint"),
    [
        ("missing", 1, "there is no module 'missing'"),
        ("shop --url /", 1, "--url / gave status 400; if the app checks the host, give a full URL"),
        ("shop --url /crash", 1, "--url /crash got no whole response"),
        ("shop --url wait", 2, "expected a path"),
        ("shop --threads many", 78, "--threads"),
    ],
)
def test_a_failure_names_its_cause_and_gives_no_advice(size, words, code, complaint):
    done = size(*words.split())
    assert (done.returncode, done.stdout) == (code, "")
    assert complaint in done.stderr
    assert "Traceback" not in done.stderr


def test_it_says_when_no_size_fits(size):
    done = size("shop", "--db-max-connections", 10, "--hosts", 4)
    assert (done.returncode, "no size fits" in done.stderr) == (1, True)
    assert reasoning(done, r"The smallest pool needs (\d+)") == [15]


def test_control_commands_do_not_find_it_and_a_signal_leaves_nothing(folder, environ, cleanup):
    command = [*FPM, "size", "tests.apps.puppet:wsgi", "--url", "/?hold=gate"]
    process = cleanup.enter_context(psutil.Popen(command, env=environ, stdout=subprocess.PIPE))
    cleanup.callback(lambda: process.poll() is None and process.kill())
    wait_until((folder / "gate.held").exists)
    with pytest.raises(NoMasterError):
        find_master(process.pid)
    children = process.children(recursive=True)
    process.send_signal(signal.SIGTERM)
    assert process.wait(PATIENCE) == 1
    assert not any(map(is_alive, children))


@pytest.mark.skipif(INITDB is None, reason="needs PostgreSQL")
def test_the_connection_advice_survives_a_reload_under_load(size, serve, folder, cleanup):
    limit = 15
    database = Postgres(folder, max_connections=limit)
    cleanup.callback(database.finish)
    with psycopg.connect(database.dsn) as connection:
        connection.execute("create role shop login")  # a superuser could use the reserve
    (folder / "orders.py").write_text(DATABASE_APP)
    app = ("orders", "-e", f"DSN={database.dsn} user=shop")

    done = size(*app, "--threads", 2, "--url", "/", "--db-max-connections", limit)
    assert (advised(done), advised(done, "threads")) == (4, 2)
    (folder / "www.conf").write_text(done.stdout)
    server = serve(*app, "-R", "-y", "www.conf", clear_env="no")

    def connections():
        return database.query("select count(*) from pg_stat_activity where usename = 'shop'")[0][0]

    with Traffic(server.address, connections=24) as traffic:
        for _ in range(2):
            wait_until(lambda: connections() >= 8, "every thread to connect")
            list(server.admin.reload(None))
        traffic.wait_for_more(50)
    assert not traffic.failures
    assert server.status()["recycles"]["reload"] == 8
    assert "FATAL" not in database.log.partition("ready to accept connections")[2]
