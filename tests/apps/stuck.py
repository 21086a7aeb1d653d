"""The puppet app, with more ways to be held up.

?stick=NAME&by=WAY   make the file NAME.held, then stay in `stuck_in_WAY` until there is a file NAME
?drip=NAME           send a line every 50 ms until there is a file NAME
?sip=NAME            read a byte of the body every 50 ms until there is a file NAME
"""

import asyncio
import ctypes
import os
import time
from urllib.parse import parse_qsl

from tests.apps import puppet

LIBC_WITH_GIL = ctypes.PyDLL(None)


def arrive(name):
    (puppet.FOLDER / f"{name}.held").write_text(str(os.getpid()))
    return puppet.FOLDER / name


def stuck_in_sleep(release):
    while not os.access(release, os.F_OK):
        time.sleep(0.01)


def stuck_in_loop(release):
    while not os.access(release, os.F_OK):
        for _ in range(2_000_000):
            pass


def stuck_in_gil(release):
    os.close(LIBC_WITH_GIL.open(os.fsencode(f"{release}.fifo"), os.O_RDONLY))


async def stuck_in_await(release):
    while not os.access(release, os.F_OK):
        await asyncio.sleep(0.01)


BLOCKING = {"sleep": stuck_in_sleep, "loop": stuck_in_loop, "gil": stuck_in_gil}


def _drip(name):
    release = arrive(name)
    while not release.exists():
        yield b"drip\n"


def wsgi(environ, start_response):
    query = dict(parse_qsl(environ["QUERY_STRING"]))
    if "drip" in query:
        start_response("200 OK", [])
        return (time.sleep(0.05) or line for line in _drip(query["drip"]))
    if "sip" in query:
        for _ in _drip(query["sip"]):
            environ["wsgi.input"].read(1)
            time.sleep(0.05)
    if "stick" in query:
        BLOCKING[query.get("by", "sleep")](arrive(query["stick"]))
    return puppet.wsgi(environ, start_response)


async def asgi(scope, receive, send):
    query = dict(parse_qsl(scope.get("query_string", b"").decode()))
    if "drip" in query:
        await send({"type": "http.response.start", "status": 200})
        for line in _drip(query["drip"]):
            await send({"type": "http.response.body", "body": line, "more_body": True})
            await asyncio.sleep(0.05)
        await send({"type": "http.response.body"})
        return
    if "stick" in query:
        release, way = arrive(query["stick"]), query.get("by", "await")
        if way == "await":
            await stuck_in_await(release)
        elif way == "task":
            await asyncio.wait([asyncio.create_task(stuck_in_await(release))])
        else:
            BLOCKING[way](release)
    await puppet.asgi(scope, receive, send)
