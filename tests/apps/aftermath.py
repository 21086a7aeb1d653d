"""Apps whose work, or whose garbage, outlasts the response."""

import asyncio
import contextvars
import gc
import weakref

from starlette.applications import Starlette
from starlette.background import BackgroundTask
from starlette.responses import FileResponse, PlainTextResponse, StreamingResponse
from starlette.routing import Route

from tests.apps.puppet import FOLDER


class Mark:
    pass


marks = weakref.WeakSet()
current = contextvars.ContextVar("current")


async def _listen(receive, mark):
    while (await receive())["type"] != "http.disconnect":
        pass


async def hoarder(scope, receive, send):
    """Ties a Mark to each request. GET / gives the number that are still alive."""
    if scope["type"] == "lifespan":
        return
    if scope["path"] == "/":
        gc.collect()
        await send({"type": "http.response.start", "status": 200})
        await send({"type": "http.response.body", "body": b"%d" % len(marks)})
        return
    marks.add(mark := Mark())
    current.set((send, mark))
    if scope["type"] == "websocket":
        await receive()
        await send({"type": "websocket.accept"})
        await send({"type": "websocket.send", "text": (await receive())["text"]})
    else:
        current.set((send, asyncio.create_task(_listen(receive, mark))))
        await asyncio.sleep(0)
        raise RuntimeError


async def _order(request):
    (FOLDER / "begun").touch()
    while not (FOLDER / "left").exists():
        await asyncio.sleep(0.01)
    background = BackgroundTask((FOLDER / "done").touch)
    if request.query_params:
        return FileResponse(__file__, background=background)
    return PlainTextResponse("ok", background=background)


async def _events(request):
    async def stream():
        try:
            yield "data: hello\n\n"
            (FOLDER / "begun").touch()
            await asyncio.Event().wait()
        finally:
            (FOLDER / "done").touch()

    return StreamingResponse(stream())


starlette = Starlette(routes=[Route("/order", _order), Route("/events", _events)])
