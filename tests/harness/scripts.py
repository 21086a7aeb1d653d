"""Writing releases of the scripted app, and following what becomes of them."""

import os
import textwrap

import click
import psutil

from tests.harness.server import is_alive
from tests.harness.waiting import wait_until

SYNTAX_ERROR = "def broken(:"


def write_app(folder, code="", version="1", name="app"):
    """Write app.py, which has `wsgi` and `asgi`."""
    folder.mkdir(parents=True, exist_ok=True)
    draft = folder / f"{name}.draft"
    draft.write_text(
        "import os, sys, time\n"
        "from tests.apps.scripted import FOLDER, hold, is_first, make_apps, note\n"
        f"VERSION = {version!r}\n{textwrap.dedent(code)}\n"
        "wsgi, asgi = make_apps(globals())\n"
    )
    draft.replace(folder / f"{name}.py")


def journal(folder, topic):
    """What the app has noted under that first word."""
    path = folder / "journal"
    lines = [line.partition(" ") for line in path.read_text().splitlines()] if path.exists() else []
    return [rest for first, _, rest in lines if first == topic]


def wait_until_held(folder, name):
    wait_until((folder / f"{name}.held").exists, f"the app to be held at {name!r}")


def begin_held_request(server, name, cleanup):
    """Return the client, once the app is running its request."""
    client = cleanup.enter_context(server.connect())
    client.send("GET", f"/?hold={name}")
    wait_until_held(server.folder, name)
    return client


def reload(server, pool=None):
    """As `fpm reload`, without the cost of starting the command. Return the error, if any."""
    try:
        list(server.admin.reload(pool))
    except click.ClickException as error:
        return error.message
    return None


def replace_workers(server):
    """Recycle each worker, and wait until all of them have gone."""
    old = server.workers()
    server.admin.order("/admin/recycle")
    wait_until_gone(server, old)


def wait_until_gone(server, pids):
    def have_gone():
        ended = server.events("exit") + server.events("crash")
        return set(pids) <= {event["pid"] for event in ended}

    wait_until(have_gone, f"workers {pids} to end")


def wait_for_no_workers(server):
    wait_until(lambda: not server.status()["workers"], "the pool to empty")


def wait_until_settled(server):
    """Until no worker is starting, draining or on old code."""

    def is_settled(pool):
        workers = pool["workers"]
        is_calm = not any(w["draining"] or w["state"] == "starting" for w in workers)
        return is_calm and pool["state"] == "serving"

    wait_until(lambda: all(map(is_settled, server.admin.get("/admin/status")["pools"])), "calm")


def version_of(front):
    return front.get().header("x-version")


def templates(server):
    return [child for child in psutil.Process(server.pid).children() if _is_template(child)]


def _is_template(process):
    try:
        return is_alive(process) and "".join(process.cmdline()).startswith("fpm: template")
    except psutil.NoSuchProcess:
        return False


def point(link, target):
    """Switch a symlink in one step, as a deploy does."""
    os.symlink(target, f"{link}.new")
    os.replace(f"{link}.new", link)
