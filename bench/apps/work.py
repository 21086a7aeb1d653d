"""An app that waits and computes as its query string says, and notes each numbered request."""

import asyncio
import os
import time
from urllib.parse import parse_qsl
from wsgiref.types import StartResponse, WSGIEnvironment

from bench.apps import bare

LOADED = time.monotonic()
LEDGER = "ledger"


def begin(query: str) -> float:
    """Notes the request, spends its CPU time, and returns the seconds that it should wait."""
    order = dict(parse_qsl(query))
    if "id" in order:
        with open(LEDGER, "a") as ledger:
            ledger.write(f"{order['id']} {os.getpid()} {time.monotonic()} {LOADED}\n")
    until = time.thread_time() + float(order.get("cpu", 0))
    while time.thread_time() < until:
        pass
    return float(order.get("wait", 0))


def work_wsgi(environ: WSGIEnvironment, start_response: StartResponse) -> list[bytes]:
    bare.read_wsgi(environ)
    if wait := begin(environ["QUERY_STRING"]):
        time.sleep(wait)
    return bare.fixed_wsgi(environ, start_response)


async def work_asgi(scope: bare.Message, receive: bare.Receive, send: bare.Send) -> None:
    if scope["type"] == "http":
        await bare.read_asgi(receive)
        if wait := begin(scope["query_string"].decode()):
            await asyncio.sleep(wait)
    await bare.fixed_asgi(scope, receive, send)
