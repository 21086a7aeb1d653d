"""Apps that do as little as they can, so that the server's own cost shows."""

import itertools
import os
from collections.abc import Awaitable, Callable, Iterable, Iterator
from typing import Any
from wsgiref.types import StartResponse, WSGIEnvironment

Message = dict[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]

SIZE = int(os.environ.get("BENCH_SIZE", "100"))
BODY = b"x" * SIZE
LENGTH = str(SIZE)
RAW_LENGTH = LENGTH.encode()
BLOCK = 65536
PIECES = 20
TEXT = ("Content-Type", "text/plain")
RAW_TEXT = (b"content-type", b"text/plain")
serial = itertools.count()


async def lifespan(receive: Receive, send: Send) -> None:
    for phase in ("startup", "shutdown"):
        await receive()
        await send({"type": f"lifespan.{phase}.complete"})


async def answer(send: Send, body: bytes, headers: Iterable[tuple[bytes, bytes]] = ()) -> None:
    fields = [RAW_TEXT, (b"content-length", b"%d" % len(body)), *headers]
    await send({"type": "http.response.start", "status": 200, "headers": fields})
    await send({"type": "http.response.body", "body": body})


def fixed_wsgi(environ: WSGIEnvironment, start_response: StartResponse) -> list[bytes]:
    start_response("200 OK", [TEXT, ("Content-Length", LENGTH)])
    return [BODY]


async def fixed_asgi(scope: Message, receive: Receive, send: Send) -> None:
    if scope["type"] == "lifespan":
        await lifespan(receive, send)
        return
    headers = [RAW_TEXT, (b"content-length", RAW_LENGTH)]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    await send({"type": "http.response.body", "body": BODY})


def varied_wsgi(environ: WSGIEnvironment, start_response: StartResponse) -> list[bytes]:
    """No two responses have the same headers, which defeats a cache of response heads."""
    number = next(serial)
    headers = [
        TEXT,
        ("Content-Length", LENGTH),
        ("ETag", f'"{number:x}"'),
        ("Set-Cookie", f"visit={number}; Path=/; HttpOnly"),
        ("Cache-Control", f"private, max-age={number % 3600}"),
    ]
    start_response("200 OK", headers)
    return [BODY]


async def varied_asgi(scope: Message, receive: Receive, send: Send) -> None:
    if scope["type"] == "lifespan":
        await lifespan(receive, send)
        return
    number = next(serial)
    headers = [
        (b"etag", b'"%x"' % number),
        (b"set-cookie", b"visit=%d; Path=/; HttpOnly" % number),
        (b"cache-control", b"private, max-age=%d" % (number % 3600)),
    ]
    await answer(send, BODY, headers)


def read_wsgi(environ: WSGIEnvironment) -> int:
    """Reads and drops the request's body, and returns its size."""
    expected = int(environ.get("CONTENT_LENGTH") or 0)
    size = 0
    while size < expected and (block := environ["wsgi.input"].read(min(BLOCK, expected - size))):
        size += len(block)
    return size


async def read_asgi(receive: Receive) -> int:
    size = 0
    while True:
        message = await receive()
        size += len(message.get("body", b""))
        if not message.get("more_body"):
            return size


def upload_wsgi(environ: WSGIEnvironment, start_response: StartResponse) -> list[bytes]:
    body = b"%d" % read_wsgi(environ)
    start_response("200 OK", [TEXT, ("Content-Length", str(len(body)))])
    return [body]


async def upload_asgi(scope: Message, receive: Receive, send: Send) -> None:
    if scope["type"] == "lifespan":
        await lifespan(receive, send)
        return
    await answer(send, b"%d" % await read_asgi(receive))


def pieces(size: int, piece: int) -> Iterator[bytes]:
    return (b"x" * min(piece, size - sent) for sent in range(0, size, piece))


async def send_all(send: Send, body: Iterable[bytes]) -> None:
    await send({"type": "http.response.start", "status": 200, "headers": [RAW_TEXT]})
    for piece in body:
        await send({"type": "http.response.body", "body": piece, "more_body": True})
    await send({"type": "http.response.body"})


def stream_wsgi(environ: WSGIEnvironment, start_response: StartResponse) -> Iterator[bytes]:
    start_response("200 OK", [TEXT])
    return pieces(SIZE, SIZE // PIECES)


async def stream_asgi(scope: Message, receive: Receive, send: Send) -> None:
    if scope["type"] == "lifespan":
        await lifespan(receive, send)
        return
    await send_all(send, pieces(SIZE, SIZE // PIECES))


def transfer_wsgi(environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
    """Takes an upload, or streams as many bytes as the query string says."""
    if environ["REQUEST_METHOD"] == "POST":
        return upload_wsgi(environ, start_response)
    start_response("200 OK", [TEXT])
    return pieces(int(environ["QUERY_STRING"] or 0), BLOCK)


async def transfer_asgi(scope: Message, receive: Receive, send: Send) -> None:
    if scope.get("method") == "GET":
        await send_all(send, pieces(int(scope["query_string"] or 0), BLOCK))
    else:
        await upload_asgi(scope, receive, send)


async def echo_asgi(scope: Message, receive: Receive, send: Send) -> None:
    if scope["type"] != "websocket":
        await fixed_asgi(scope, receive, send)
        return
    await receive()
    await send({"type": "websocket.accept"})
    while (message := await receive())["type"] == "websocket.receive":
        await send({"type": "websocket.send", "text": message["text"]})
