"""The puppet app, with parts that a test writes (see tests/harness/scripts.py).

GET /NAME answers with what the script's `get_NAME()` returns, and a generator is streamed. The
script may also define `startup()` and `shutdown()`. X-Version is the script's VERSION.
"""

import asyncio
import inspect
import os
import time

from tests.apps import puppet
from tests.apps.puppet import FOLDER


def note(*words):
    """Add a line to the journal."""
    with (FOLDER / "journal").open("a") as journal:
        journal.write(" ".join(map(str, words)) + "\n")


def hold(name):
    """Make the file NAME.held, then wait until there is a file NAME."""
    (FOLDER / f"{name}.held").touch()
    while not (FOLDER / name).exists():
        time.sleep(0.01)


def is_first(name):
    """True once, across all processes."""
    try:
        (FOLDER / name).touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def make_apps(script):
    def extra_headers():
        return [("x-version", script["VERSION"])]

    def answer(path):
        if (function := script.get(f"get_{path[1:]}")) is None:
            return None
        result = function()
        return (str(p).encode() for p in (result if inspect.isgenerator(result) else [result]))

    def wsgi(environ, start_response):
        if (pieces := answer(environ["PATH_INFO"])) is None:
            return puppet.wsgi(environ, lambda s, h: start_response(s, h + extra_headers()))
        start_response("200 OK", [("x-pid", str(os.getpid())), *extra_headers()])
        return pieces

    async def asgi(scope, receive, send):
        async def send_with_version(event):
            if "headers" in event:
                event["headers"] += [(k.encode(), v.encode()) for k, v in extra_headers()]
            await send(event)

        if scope["type"] == "lifespan":
            await _live(script, receive, send)
        elif (pieces := answer(scope["path"])) is None:
            await puppet.asgi(scope, receive, send_with_version)
        else:
            headers = [(b"x-pid", b"%d" % os.getpid())]
            await send_with_version(
                {"type": "http.response.start", "status": 200, "headers": headers}
            )
            for piece in pieces:
                await send({"type": "http.response.body", "body": piece, "more_body": True})
                await asyncio.sleep(0)
            await send({"type": "http.response.body"})

    return wsgi, asgi


async def _live(script, receive, send):
    for stage in ("startup", "shutdown"):
        await receive()
        try:
            script.get(stage, lambda: None)()
        except Exception as error:
            await send({"type": f"lifespan.{stage}.failed", "message": str(error)})
            return
        await send({"type": f"lifespan.{stage}.complete"})
