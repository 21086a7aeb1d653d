"""One app, as `wsgi` and as `asgi`, that does what its URL says.

POST /count      note the body's number in the file `runs`
?hold=NAME       make the file NAME.held, then wait until there is a file NAME
?sleep=SECONDS   wait
Each response echoes the body or, with none, is the worker's pid. X-Pid is always the pid.
Files are in $TEST_FOLDER. $TEST_IMPORT_SECONDS slows the import down.
"""

import asyncio
import os
import time
from pathlib import Path
from urllib.parse import parse_qsl

FOLDER = Path(os.environ.get("TEST_FOLDER", "."))

time.sleep(float(os.environ.get("TEST_IMPORT_SECONDS", 0)))


def _act(path, query, body):
    """Yield the seconds to wait between steps."""
    if path == "/count":
        with (FOLDER / "runs").open("ab") as runs:
            runs.write(body + b"\n")
    arguments = dict(parse_qsl(query))
    if name := arguments.get("hold"):
        (FOLDER / f"{name}.held").touch()
        while not (FOLDER / name).exists():
            yield 0.01
    if seconds := arguments.get("sleep"):
        yield float(seconds)


def wsgi(environ, start_response):
    body = environ["wsgi.input"].read()
    for seconds in _act(environ["PATH_INFO"], environ["QUERY_STRING"], body):
        time.sleep(seconds)
    start_response("200 OK", [("Content-Type", "text/plain"), ("X-Pid", str(os.getpid()))])
    return [body or b"%d" % os.getpid()]


async def asgi(scope, receive, send):
    if scope["type"] != "http":
        return
    body, event = b"", {"more_body": True}
    while event.get("more_body"):
        event = await receive()
        body += event.get("body", b"")
    if event["type"] == "http.disconnect":
        return
    for seconds in _act(scope["path"], scope["query_string"].decode(), body):
        await asyncio.sleep(seconds)
    headers = [(b"content-type", b"text/plain"), (b"x-pid", b"%d" % os.getpid())]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    await send({"type": "http.response.body", "body": body or b"%d" % os.getpid()})
