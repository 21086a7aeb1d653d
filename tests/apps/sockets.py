"""A WebSocket app that does what its path says, and notes what it meets in the file `?note=`."""

import asyncio
import json
import os
import time
from pathlib import Path
from urllib.parse import parse_qsl

FOLDER = Path(os.environ.get("TEST_FOLDER", "."))
ACCEPT = {"type": "websocket.accept"}
FLOOD_MESSAGE, FLOOD_COUNT = 1 << 16, 1024


class Session:
    def __init__(self, scope, receive, send):
        self.scope, self.receive, self.send = scope, receive, send
        self.query = dict(parse_qsl(scope["query_string"].decode()))

    def note(self, value):
        with (FOLDER / self.query.get("note", "notes")).open("a") as notes:
            notes.write(json.dumps(value) + "\n")

    async def say(self, text):
        await self.send({"type": "websocket.send", "text": text})

    async def released(self):
        while not (FOLDER / self.query["until"]).exists():
            await asyncio.sleep(0.01)

    async def note_ending(self, event):
        self.note([event["type"], event["code"], event["reason"]])
        try:
            await self.say("too late")
        except OSError:
            self.note("OSError")
            raise

    async def echo(self):
        await self.send(ACCEPT)
        while (event := await self.receive())["type"] == "websocket.receive":
            assert (event["text"] is None) != (event["bytes"] is None)
            if event["text"] == "pid":
                await self.say(str(os.getpid()))
            elif event["text"] == "block":
                time.sleep(float(self.query["seconds"]))
                await self.say("back")
            else:
                await self.send(event | {"type": "websocket.send"})
        await self.note_ending(event)

    async def show_scope(self):
        headers = [(b"x-one", b"1"), [b"set-cookie", b"a=1"], (b"set-cookie", b"b=2")]
        chosen = (self.scope["subprotocols"] or [None])[-1]
        await self.send(ACCEPT | {"subprotocol": chosen, "headers": iter(headers)})
        await self.say(repr(self.scope))
        await self.receive()

    async def accept_late(self):
        self.note("asked")
        await self.released()
        await self.echo()

    async def never_answer(self):
        self.note("asked")
        await self.note_ending(await self.receive())

    async def refuse(self):
        await self.send({"type": "websocket.close", "code": 4000})
        await self.note_ending(await self.receive())

    async def deny(self):
        start = {"status": 401, "headers": [(b"www-authenticate", b"Basic")]}
        await self.send({"type": "websocket.http.response.start", **start})
        await self.send({"type": "websocket.http.response.body", "body": b"who ", "more_body": 1})
        await self.send({"type": "websocket.http.response.body", "body": b"are you?"})

    async def close(self):
        await self.send(ACCEPT)
        await self.send({"type": "websocket.close", **json.loads(self.query["with"])})
        await self.note_ending(await self.receive())

    async def leave(self):
        await self.send(ACCEPT)

    async def fail_early(self):
        raise RuntimeError("the app's own fault")

    async def fail(self):
        await self.send(ACCEPT)
        await self.fail_early()

    async def split_header(self):
        await self.send(ACCEPT | {"headers": [(b"x-one", b"1\r\nx-two: 2")]})

    async def impatient(self):
        """Give up on receive() again and again, with two tasks at it."""
        await self.send(ACCEPT)

        async def listen():
            while True:
                try:
                    event = await asyncio.wait_for(self.receive(), 0.002)
                except TimeoutError:
                    continue
                if event["type"] == "websocket.disconnect":
                    return
                await self.say(event["text"])

        await asyncio.gather(listen(), listen())

    async def talk(self):
        """Send until that fails, and only then listen."""
        await self.send(ACCEPT)
        try:
            while True:
                await self.say("tick")
                await asyncio.sleep(0.001)
        except OSError:
            await self.note_ending(await self.receive())

    async def flood(self):
        await self.send(ACCEPT)
        try:
            for number in range(FLOOD_COUNT):
                await self.send({"type": "websocket.send", "bytes": bytes(FLOOD_MESSAGE)})
                self.note(number)
        except OSError:
            pass
        await self.note_ending(await self.receive())

    async def count_late(self):
        await self.send(ACCEPT)
        await self.released()
        count = 0
        while (event := await self.receive())["type"] == "websocket.receive":
            count += 1
        self.note([count, event["code"]])


async def app(scope, receive, send):
    if scope["type"] == "lifespan":
        await receive()
        scope["state"]["made"] = "at startup"
        await send({"type": "lifespan.startup.complete"})
        await receive()
        await send({"type": "lifespan.shutdown.complete"})
    elif scope["type"] == "http":
        await send({"type": "http.response.start", "status": 200})
        await send({"type": "http.response.body", "body": b"plain HTTP"})
    else:
        assert await receive() == {"type": "websocket.connect"}
        await getattr(Session(scope, receive, send), scope["path"].split("/")[1])()
