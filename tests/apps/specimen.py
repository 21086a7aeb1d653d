"""One app, as `wsgi` and as `asgi`, for the conformance suite. It leaves the URL to the test.

It describes each request, unless X-Act names one of the acts below. X-With holds the act's
arguments as a Python literal. Notes and other files are in $TEST_FOLDER.

The steps of `respond` are:
    b"..."              send these bytes
    0.5                 wait this many seconds
    ("fill", N, SIZE)   send N blocks of SIZE bytes
    ("wait", NAME)      wait until there is such a file
    ("block", NAME)     the same, holding up an event loop
    ("fail",)           raise an error
    ("endless",)        send for ever
"""

import ast
import asyncio
import gzip
import io
import os
import sys
import time
import warnings
import zlib
from pathlib import Path
from wsgiref.validate import WSGIWarning, validator

FOLDER = Path(os.environ.get("TEST_FOLDER", "."))
PLAIN = [("Content-Type", "text/plain")]
SECRET = "the app's secret"

warnings.simplefilter("error", WSGIWarning)


def note(name, line):
    if name:
        with (FOLDER / name).open("a") as file:
            print(line, file=file)


def block(number, size):
    return bytes([number % 251]) * size


def _play(steps):
    """Yield bytes to send, and seconds to wait."""
    for step in steps:
        match step:
            case ("fill", count, size):
                yield from (block(number, size) for number in range(count))
            case ("wait", name):
                while not (FOLDER / name).exists():
                    yield 0.005
            case ("block", name):
                while not (FOLDER / name).exists():
                    time.sleep(0.005)
            case ("fail",):
                raise RuntimeError(SECRET)
            case ("endless",):
                while True:
                    yield from (b"data: more\n\n", 0.01)
            case _:
                yield step


def _literal(mapping):
    kinds = (str, bytes, int, tuple, list, dict, type(None))
    return {key: value for key, value in mapping.items() if isinstance(value, kinds)}


class _Body:
    """An iterable that is no generator, so that only the server can call its close()."""

    def __init__(self, steps, notes):
        self._steps, self._notes = steps, notes

    def __iter__(self):
        for step in _play(self._steps):
            if isinstance(step, float):
                time.sleep(step)
            else:
                yield step

    def close(self):
        note(self._notes, "over")


class Wsgi:
    def __init__(self, environ, start_response, /):
        self.environ, self.start = environ, start_response

    def answer(self, value):
        self.start("200 OK", [*PLAIN, ("X-Pid", str(os.getpid()))])
        return [repr(value).encode()]

    def describe(self):
        environ = self.environ
        seen = {
            "method": environ["REQUEST_METHOD"],
            "mount": environ["SCRIPT_NAME"],
            "path": environ["PATH_INFO"].encode("latin-1").decode(errors="replace"),
            "query": environ["QUERY_STRING"].encode("latin-1"),
            "scheme": environ["wsgi.url_scheme"],
            "client": environ.get("REMOTE_ADDR") or None,
            "headers": {
                key.removeprefix("HTTP_").lower().replace("_", "-"): value
                for key, value in environ.items()
                if key.startswith(("HTTP_", "CONTENT_")) and value
            },
            "body": environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0)),
            "native": _literal(environ),
            "is_plain_dict": type(environ) is dict,
        }
        environ.clear()  # which must not reach the next request
        return self.answer(seen)

    def digest(self):
        size = checksum = 0
        while data := self.environ["wsgi.input"].read(65536):
            size, checksum = size + len(data), zlib.crc32(data, checksum)
        return self.answer((size, checksum))

    def respond(self, steps=(), status=200, headers=PLAIN, notes=None, whole=None):
        self.start(f"{status} Reason" if isinstance(status, int) else status, list(headers))
        return _Body(steps, notes) if whole is None else [whole]

    def send_file(self, name, headers=PLAIN, offset=0, kind="plain", notes=None):
        class NotedFile(io.BufferedReader):
            def close(self):
                note(notes, "closed")
                super().close()

        file = {
            "plain": lambda path: NotedFile(io.FileIO(path)),
            "gzip": gzip.open,
            "memory": lambda path: io.BytesIO(path.read_bytes()),
        }[kind](FOLDER / name)
        file.read(offset)
        self.start("200 OK", list(headers))
        return self.environ["wsgi.file_wrapper"](file, 4096)

    def fail(self, kind="RuntimeError"):
        raise {"RuntimeError": RuntimeError, "SystemExit": SystemExit}[kind](SECRET)

    def return_early(self):
        return []

    def validated(self, act, **arguments):
        app = validator(lambda *call: getattr(Wsgi(*call), act)(**arguments))
        return app(self.environ, self.start)

    def read_in_ways(self):
        body = self.environ["wsgi.input"]
        reads = [body.read(2), body.readline(), body.readline(2), next(iter(body))]
        return self.answer([*reads, body.readlines(1), body.read(), body.read(1), body.readline()])

    def write_errors(self, word):
        errors = self.environ["wsgi.errors"]
        errors.write(f"{word} one \N{SNOWMAN}\n")
        errors.writelines([f"{word} two\n"])
        errors.flush()
        return self.answer(None)

    def use_write(self, wait):
        write = self.start("200 OK", PLAIN)
        write(b"written,")
        list(_Body([("wait", wait)], None))
        return [b"returned"]

    def start_late(self):
        yield b""
        self.start("201 Created", PLAIN)
        yield b"late"

    def change_mind(self, first):
        self.start("200 OK", [*PLAIN, ("X-First", "yes")])
        yield first
        try:
            raise RuntimeError(SECRET)
        except RuntimeError:
            self.start("503 Changed", PLAIN, sys.exc_info())
        yield b"sorry"

    def start_twice(self):
        self.start("200 OK", PLAIN)
        return self.answer(None)


class Asgi:
    def __init__(self, scope, receive, send):
        self.scope, self.receive, self.send = scope, receive, send

    async def start(self, status=200, headers=PLAIN):
        pairs = [[name.lower().encode(), value.encode("latin-1")] for name, value in headers]
        await self.send({"type": "http.response.start", "status": status, "headers": pairs})

    async def more(self, body, more_body=True):
        await self.send({"type": "http.response.body", "body": body, "more_body": more_body})

    async def answer(self, value):
        await self.start(headers=[*PLAIN, ("X-Pid", str(os.getpid()))])
        await self.more(repr(value).encode(), False)

    async def pieces(self):
        event = {"more_body": True}
        while event.get("more_body"):
            event = await self.receive()
            if event["type"] == "http.disconnect":
                raise ClientDisconnect
            yield event.get("body", b"")

    async def describe(self):
        scope, headers = self.scope, {}
        for name, value in scope["headers"]:
            headers.setdefault(name.decode("latin-1"), []).append(value.decode("latin-1"))
        seen = {
            "method": scope["method"],
            "mount": scope["root_path"],
            "path": scope["path"].removeprefix(scope["root_path"]),
            "query": scope["query_string"],
            "scheme": scope["scheme"],
            "client": scope["client"] and scope["client"][0],
            "headers": {k: ("; " if k == "cookie" else ", ").join(v) for k, v in headers.items()},
            "body": b"".join([piece async for piece in self.pieces()]),
            "native": scope,
        }
        await self.answer(seen)
        for value in (*scope.values(), scope):  # which must not reach the next request
            if isinstance(value, dict | list):
                value.clear()

    async def digest(self, wait=None):
        for seconds in _play([("wait", wait)] if wait else []):
            await asyncio.sleep(seconds)
        size = checksum = 0
        async for data in self.pieces():
            size, checksum = size + len(data), zlib.crc32(data, checksum)
        await self.answer((size, checksum))

    async def respond(self, steps=(), status=200, headers=PLAIN, notes=None, whole=None):
        try:
            await self.start(status, headers)
            for step in _play(steps):
                await (asyncio.sleep(step) if isinstance(step, float) else self.more(step))
            await self.more(whole or b"", False)
        finally:
            note(notes, "over")

    async def send_file(self, name, headers=PLAIN):
        assert "http.response.pathsend" in self.scope["extensions"]
        await self.start(headers=headers)
        await self.send({"type": "http.response.pathsend", "path": str(FOLDER / name)})

    async def fail(self, kind="RuntimeError"):
        Wsgi.fail(self, kind)

    async def return_early(self):
        pass

    async def events(self, events, notes=None):
        """Send each event, or receive one for each None, and note what came of it."""
        for event in events:
            try:
                outcome = await (self.send(event) if event else self.receive())
            except Exception as error:
                note(notes, "OSError" if isinstance(error, OSError) else "error")
                raise
            note(notes, outcome["type"] if outcome else "sent")

    async def echo(self):
        await self.start()
        async for piece in self.pieces():
            await self.more(piece)
        await self.more(b"", False)


class ClientDisconnect(Exception):
    """As Starlette's."""


def wsgi(environ, start_response, /):
    act = getattr(Wsgi(environ, start_response), environ.get("HTTP_X_ACT", "describe"))
    return act(**ast.literal_eval(environ.get("HTTP_X_WITH", "{}")))


async def asgi(scope, receive, send):
    if scope["type"] == "http":
        headers = dict(scope["headers"])
        act = getattr(Asgi(scope, receive, send), headers.get(b"x-act", b"describe").decode())
        await act(**ast.literal_eval(headers.get(b"x-with", b"{}").decode()))
