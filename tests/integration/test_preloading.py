"""Preloading is on by default, so workers must share nothing that is unsafe to share."""

import gzip
import http.server
import os
import signal
import threading

import pytest

from tests.harness.postgres import INITDB, Postgres
from tests.harness.scripts import (
    journal,
    reload,
    replace_workers,
    templates,
    wait_until_gone,
    write_app,
)
from tests.harness.traffic import Traffic
from tests.harness.waiting import wait_until

NOTES_IMPORT = "note('import', os.getpid())\n"


def pids(folder, topic):
    return [int(line.split()[0]) for line in journal(folder, topic)]


@pytest.mark.parametrize(
    "code, finding",
    [
        ("import sqlite3; db = sqlite3.connect('db'); db.execute('vacuum')", "an open file ("),
        (
            "import threading; threading.Thread(target=hold, args=['x'], daemon=True).start()",
            "a running thread (",
        ),
        ("import _thread; _thread.start_new_thread(time.sleep, (999,))", "a thread that"),
        ("import asyncio; loop = asyncio.new_event_loop()", "a connection to a socket pair"),
        ("import numpy; rng = numpy.random.default_rng()", "a numpy random generator"),
    ],
    ids=["sqlite", "thread", "native thread", "event loop", "numpy generator"],
)
def test_each_worker_imports_an_app_that_holds_something_unshareable(serve, folder, code, finding):
    write_app(folder, NOTES_IMPORT + code)
    server = serve("app:wsgi", "-w", 2)
    assert server.workers() <= set(pids(folder, "import"))
    [line] = [line for line in server.log.splitlines() if "must not share" in line]
    assert finding in line
    assert "hook.after_fork" in line


def test_harmless_things_are_preloaded_and_each_worker_has_its_own_randomness(serve, folder):
    code = """
        import gc, logging, random, socket
        import numpy
        note("import", os.getpid())
        numpy.ones((64, 64)) @ numpy.ones((64, 64))
        logging.basicConfig(filename="app.log")
        statsd = socket.socket(type=socket.SOCK_DGRAM)
        statsd.bind(("127.0.0.1", 0))
        statsd.connect(statsd.getsockname())
        unseeded, seeded, legacy = random.Random(), random.Random(1), numpy.random.random
        seeded_numpy = numpy.random.default_rng(1)

        def after_fork():
            for draw in (random.random, unseeded.random, legacy):
                note("unseeded", draw())
            note("seeded", seeded.random(), seeded_numpy.random())
            note("frozen", gc.get_freeze_count() > 0)
    """
    write_app(folder, code)
    server = serve("app:wsgi", "-w", 3, hook__after_fork="app:after_fork")
    assert pids(folder, "import") == [templates(server)[0].pid]
    assert len(set(journal(folder, "unseeded"))) == 9
    assert len(set(journal(folder, "seeded"))) == 1
    assert journal(folder, "frozen") == ["True"] * 3


def test_preload_yes_overrules_a_finding(serve, folder):
    write_app(folder, NOTES_IMPORT + "source = open(__file__)")
    server = serve("app:wsgi", "-w", 2, preload="yes")
    assert pids(folder, "import") == [templates(server)[0].pid]


@pytest.mark.skipif(not INITDB, reason="needs PostgreSQL")
def test_no_two_workers_share_a_connection_made_at_import(serve, folder, cleanup):
    postgres = Postgres(folder)
    cleanup.callback(postgres.finish)
    code = f"""
        import psycopg
        db = psycopg.connect({postgres.dsn!r}, autocommit=True)
        def get_count():
            note("backend", os.getpid(), *db.execute("select pg_backend_pid()").fetchone())
            time.sleep(0.01)
            return "ok"
    """
    write_app(folder, code)
    server = serve("app:wsgi", "-w", 3)

    def use_every_worker():
        workers = server.workers()
        with Traffic(server.address, connections=6) as traffic:
            wait_until(lambda: workers <= set(pids(folder, "backend")), "each worker to query")
        assert {status for _, status in traffic.failures} == {200}  # it does not echo the number

    use_every_worker()
    replace_workers(server)
    use_every_worker()

    pairs = {tuple(line.split()) for line in journal(folder, "backend")}
    assert len(pairs) == len({backend for _, backend in pairs}) == 6
    assert "leaves a connection to" in server.log
    clients = "select 1 from pg_stat_activity where backend_type = 'client backend'"
    wait_until(lambda: len(postgres.query(clients)) == 3 + 1, "the old connections to close")


def test_the_template_cleans_up_after_its_last_worker_and_each_worker_after_itself(serve, folder):
    code = """
        import atexit, tempfile
        shared = tempfile.TemporaryDirectory(dir=FOLDER, prefix="shared-")
        atexit.register(lambda: note("template_exit", os.getpid()))
        def after_fork():
            global own
            own = tempfile.TemporaryDirectory(dir=FOLDER, prefix=f"own-{os.getpid()}-")
            atexit.register(note, "worker_exit", os.getpid())
    """
    write_app(folder, code)
    server = serve("app:wsgi", "-w", 2, hook__after_fork="app:after_fork")
    [shared], [template], workers = folder.glob("shared-*"), templates(server), server.workers()

    replace_workers(server)
    assert shared.exists()
    assert (set(pids(folder, "worker_exit")), pids(folder, "template_exit")) == (workers, [])
    assert len(list(folder.glob("own-*"))) == 2

    assert reload(server) is None
    wait_until(lambda: not shared.exists(), "the old template to clean up")
    assert len(pids(folder, "worker_exit")) == 4
    assert server.stop() == 0
    assert pids(folder, "template_exit")[0] == template.pid
    assert not [*folder.glob("shared-*"), *folder.glob("own-*")]


@pytest.mark.parametrize("preload", ["auto", "no"])
def test_what_the_app_has_buffered_is_written_once(serve, folder, preload):
    code = """
        log = open("app.log", "a")
        log.write("import\\n")
        def get_write(): log.write("request\\n")
    """
    write_app(folder, code)
    server = serve("app:wsgi", "-w", 1, preload=preload)
    server.get("/write")
    replace_workers(server)
    server.get("/write")
    assert server.stop() == 0
    lines = (folder / "app.log").read_text().split()
    assert (lines.count("import"), lines.count("request")) == (1 if preload == "auto" else 2, 2)


def test_a_workers_own_children_obey_term_and_its_daemons_end_with_it(serve, folder):
    code = """
        import multiprocessing.util
        def get_spawn():
            brief, lasting = (
                multiprocessing.get_context("fork").Process(target=hold, args=[name], daemon=True)
                for name in ("never", "helper")
            )
            brief.start()
            brief.terminate()
            brief.join()
            lasting.start()
            return brief.exitcode
    """
    write_app(folder, code)
    server = serve("app:wsgi", "-w", 1)
    assert server.get("/spawn").text == "-15"
    wait_until((folder / "helper.held").exists)
    assert len(server.descendants()) == 3
    replace_workers(server)
    assert len(server.descendants()) == 2


def test_errors_reach_sentry_from_every_worker(serve, folder, cleanup):
    reports = []

    class Sentry(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            reports.append(gzip.decompress(body).decode())
            self.send_response(200)
            self.end_headers()

    sentry = cleanup.enter_context(http.server.HTTPServer(("127.0.0.1", 0), Sentry))
    threading.Thread(target=sentry.serve_forever, args=[0.05]).start()
    cleanup.callback(sentry.shutdown)
    code = f"""
        import sentry_sdk
        sentry_sdk.init(
            "http://key@127.0.0.1:{sentry.server_port}/1",
            auto_enabling_integrations=False,
            http_proxy="",
        )
        def report(): sentry_sdk.capture_exception(OSError(f"from worker {{os.getpid()}}."))
    """
    write_app(folder, code)
    server = serve("app:wsgi", "-w", 2, hook__before_exit="app:report")
    workers = server.workers()
    replace_workers(server)
    assert all(f"from worker {pid}." in "".join(reports) for pid in workers)


WARMS = "def get_warm(): note('warm', os.getpid())\n"


def test_wsgi_is_warmed_up_once_in_the_template(serve, folder):
    write_app(folder, WARMS)
    server = serve("app:wsgi", "-w", 2, warmup=["/warm", "https://example.test/warm?a=b"])
    assert pids(folder, "warm") == [templates(server)[0].pid] * 2
    assert server.status()["requests_total"] == 0


def test_asgi_is_warmed_up_in_each_worker_after_its_lifespan_startup(serve, folder):
    write_app(
        folder, "def startup(): global up; up = os.getpid()\ndef get_warm(): note('warm', up)"
    )
    server = serve("app:asgi", "-w", 2, warmup=["/warm"])
    assert sorted(pids(folder, "warm")) == sorted(server.workers())


def test_a_warm_up_that_leaves_a_finding_moves_to_the_workers(serve, folder):
    code = "def get_warm(): global kept; kept = open(__file__); note('warm', os.getpid())"
    write_app(folder, NOTES_IMPORT + code)
    server = serve("app:wsgi", "-w", 2, warmup=["/warm"])
    assert pids(folder, "import")[1:] == [templates(server)[0].pid]
    assert sorted(pids(folder, "warm")[1:]) == sorted(server.workers())
    assert "warmup[] leaves an open file" in server.log


@pytest.mark.parametrize("status, said", [(302, "gave a redirect"), (404, "gave status 404")])
def test_a_warm_up_that_misses_its_page_is_reported(serve, folder, status, said):
    (folder / "app.py").write_text(f"def app(_, start): start('{status} X', []); return []")
    server = serve("app", "-w", 1, warmup=["/page"], wait=False)
    server.wait_for_log(said)
    assert server.wait_until_ready() if status == 302 else server.wait() == 1


def test_the_warm_up_can_use_what_after_fork_makes(serve, folder):
    code = "def connect(): global db; db = os.getpid()\ndef get_warm(): note('warm', db)"
    write_app(folder, code)
    server = serve("app:wsgi", "-w", 2, warmup=["/warm"], hook__after_fork="app:connect")
    assert sorted(pids(folder, "warm")) == sorted(server.workers())


HOOKS = """
def after_fork(): note("born", os.getpid(), os.environ["FPM_POOL"], os.environ["FPM_WORKER_ID"])
def before_exit(): note("leaving", os.getpid())
def child_exit(pid): note("gone", pid)
"""


@pytest.mark.parametrize("preload", ["auto", "no"])
def test_the_hooks_run_for_each_worker(serve, folder, preload):
    write_app(folder, NOTES_IMPORT + HOOKS)
    hooks = {f"hook__{name}": f"app:{name}" for name in ("after_fork", "before_exit", "child_exit")}
    server = serve("app:wsgi", "-w", 2, preload=preload, **hooks)
    assert {line.partition(" ")[2] for line in journal(folder, "born")} == {"www 1", "www 2"}
    killed = min(server.workers())
    os.kill(killed, signal.SIGKILL)
    wait_until_gone(server, [killed])
    wait_until(lambda: len(server.workers()) == 2)
    replace_workers(server)
    assert server.stop() == 0

    born = set(pids(folder, "born"))
    assert sorted(pids(folder, "gone")) == sorted(born)
    assert set(pids(folder, "leaving")) == born - {killed}
    # Running child_exit must not bring the app into a template that is meant to be without it.
    assert (born <= set(pids(folder, "import"))) == (preload == "no")


@pytest.mark.parametrize(
    "hook, cause",
    [
        ({"hook__after_fork": "app:fail"}, "hook.after_fork failed"),
        ({"hook__child_exit": "app:fial"}, "hook.child_exit: app has no 'fial'"),
    ],
)
def test_a_bad_hook_fails_the_start(serve, folder, hook, cause):
    write_app(folder, "def fail(): raise OSError('no')")
    server = serve("app:wsgi", "-w", 1, wait=False, **hook)
    server.allows_tracebacks = True
    assert server.wait() == 1
    assert cause in server.log
