"""The ASGI lifespan spec, in real workers."""

import asyncio
import signal

import pytest

from fpm.gateway.lifespan import Lifespan
from fpm.gateway.loading import LoadError
from tests.harness.waiting import wait_until

RECORDER = """
import asyncio, os, pathlib

def note(word):
    with open("notes", "a") as notes:
        notes.write(f"{os.getpid()} {word}\\n")

async def wait_for(name):
    while not os.path.exists(name):
        await asyncio.sleep(0.01)

async def app(scope, receive, send):
    if scope["type"] == "lifespan":
        assert scope["asgi"] == {"version": "3.0", "spec_version": "2.0"}
        assert (scope["state"], await receive()) == ({}, {"type": "lifespan.startup"})
        note("starting")
        await wait_for("may-start")
        scope["state"].update(loop=asyncio.get_running_loop(), mine="fresh")
        note("started")
        await send({"type": "lifespan.startup.complete"})
        assert await receive() == {"type": "lifespan.shutdown"}
        note("stopping")
        await asyncio.sleep(0.05)
        note("stopped")
        await send({"type": "lifespan.shutdown.complete"})
        return
    state = scope["state"]
    assert state["loop"] is asyncio.get_running_loop() and state["mine"] == "fresh"
    state["mine"] = "changed"
    note("request")
    await wait_for(scope["path"][1:])
    note("response")
    await send({"type": "http.response.start", "status": 200})
    await send({"type": "http.response.body"})
"""

FAILING = """
from contextlib import asynccontextmanager
from starlette.applications import Starlette

@asynccontextmanager
async def lifespan(app):
    raise ConnectionError("the database is away")
    yield

app = Starlette(lifespan=lifespan)
"""


def lives(folder):
    """What each worker noted, oldest worker first."""
    found = {}
    path = folder / "notes"
    for line in path.read_text().splitlines() if path.exists() else []:
        pid, word = line.split()
        found.setdefault(pid, []).append(word)
    return list(found.values())


def test_each_worker_serves_only_between_its_own_startup_and_shutdown(serve, folder):
    (folder / "recorder.py").write_text(RECORDER)
    server = serve("recorder", "-w", 1, wait=False)
    wait_until(lambda: lives(folder), "the startup to begin")
    with server.connect() as client:
        client.send("GET", "/may-start")
        (folder / "may-start").touch()
        assert client.receive().status == client.get("/may-start").status == 200
        assert server.command("recycle").returncode == 0
        wait_until(lambda: "stopped" in lives(folder)[0], "the first worker's shutdown")
        client.send("GET", "/may-answer")
        wait_until(lambda: "request" in lives(folder)[1], "the request to begin")
        server.signal(signal.SIGTERM)
        server.wait_for_log("stopping")
        (folder / "may-answer").touch()
        assert client.receive().status == 200
    assert server.wait() == 0
    assert lives(folder) == [
        ["starting", "started", *["request", "response"] * count, "stopping", "stopped"]
        for count in (2, 1)
    ]


def test_a_failed_startup_ends_the_server_with_its_message(serve, folder):
    (folder / "failing.py").write_text(FAILING)
    server = serve("failing", "-w", 2, wait=False, listen="unix")
    server.allows_tracebacks = True
    assert server.wait() == 1
    assert "lifespan startup failed" in server.log
    assert "ConnectionError: the database is away" in server.log
    assert "ready to handle" not in server.log


def live(*steps, mode="auto"):
    """Run a lifespan whose app takes these steps, and return what is logged."""
    logged = []

    async def app(scope, receive, send):
        for step in steps:
            if isinstance(step, BaseException):
                raise step
            await (receive() if step == "receive" else send({"type": step, "message": "why"}))

    async def main():
        lifespan = Lifespan(app, mode, lambda level, text: logged.append(f"{level}: {text}"))
        await lifespan.start()
        logged.append("serving")
        await lifespan.stop()

    asyncio.run(main())
    return "\n".join(logged)


STARTED = ("receive", "lifespan.startup.complete")


@pytest.mark.parametrize(
    "steps", [(), (ValueError("only HTTP"),), ("receive", "http.response.start")], ids=str
)
def test_an_app_without_lifespan_is_served_quietly_unless_it_is_required(steps):
    assert live(*steps).startswith("info: serving without lifespan")
    with pytest.raises(LoadError, match=r"did not answer lifespan\.startup"):
        live(*steps, mode="on")


def test_an_app_that_raises_in_its_startup_is_served_with_a_warning():
    assert live("receive", KeyError("DSN")).startswith("warning: ")
    assert "KeyError('DSN')" in live("receive", KeyError("DSN"))


def test_with_lifespan_off_the_app_is_not_asked():
    assert live("receive", "lifespan.startup.failed", mode="off") == "serving"


def test_a_failed_shutdown_is_logged_once():
    logged = live(*STARTED, "receive", "lifespan.shutdown.failed", OSError("again"))
    assert logged == "serving\nerror: the app's lifespan shutdown failed: why"
    assert live(*STARTED, "receive", OSError("disk")).endswith("OSError: disk")


def test_a_lifespan_that_fails_while_serving_is_logged_then_and_not_at_the_end():
    assert live(*STARTED, OSError("lost")).endswith("OSError: lost\nserving")
    assert live(*STARTED, "lifespan.shutdown.failed").endswith("failed: why\nserving")
