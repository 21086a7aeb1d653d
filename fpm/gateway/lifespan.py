"""ASGI's lifespan scope: the app's own start-up and shutdown, once in each worker."""

import asyncio
import traceback
from typing import Any

from fpm.gateway.exchange import Reporter
from fpm.gateway.loading import LoadError
from fpm.gateway.scope import AsgiApp, Event


class Lifespan:
    def __init__(self, app: AsgiApp, mode: str, report: Reporter) -> None:
        self.state: dict[str, Any] = {}
        self._app = app
        self._mode = mode
        self._report = report
        self._events: asyncio.Queue[Event] = asyncio.Queue()
        self._asked = ""
        self._answer: asyncio.Future[Event] | None = None
        self._task: asyncio.Task[str] | None = None

    async def start(self) -> None:
        if self._mode == "off":
            return
        self._task = asyncio.create_task(self._run(), name="lifespan")
        answer = await self._ask("lifespan.startup", self._task)
        if answer is None:
            ending = self._task.result() or "it returned"
            self._task = None
            if self._mode == "on":
                raise LoadError(f"the app did not answer lifespan.startup: {ending}")
            self._report("info", f"serving without lifespan: {ending.splitlines()[-1]}")
        elif answer["type"].endswith(".failed"):
            raise LoadError(f"the app's lifespan startup failed: {_message(answer)}")

    async def stop(self) -> None:
        if self._task is None:
            return
        answer = await self._ask("lifespan.shutdown", self._task)
        if answer is None and (trace := self._task.result()):
            self._report("error", f"the app's lifespan failed: {trace}")
        elif answer is not None and answer["type"].endswith(".failed"):
            self._report("error", f"the app's lifespan shutdown failed: {_message(answer)}")

    async def _ask(self, kind: str, task: asyncio.Task[str]) -> Event | None:
        """The app's answer, or None if it ended without one."""
        self._asked = kind
        answer = self._answer = asyncio.get_running_loop().create_future()
        self._events.put_nowait({"type": kind})
        either: list[asyncio.Future[Any]] = [answer, task]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        return answer.result() if answer.done() else None

    async def _run(self) -> str:
        """Return the traceback, if the app raises."""
        scope = {
            "type": "lifespan",
            "asgi": {"version": "3.0", "spec_version": "2.0"},
            "state": self.state,
        }
        try:
            await self._app(scope, self._events.get, self._send)
        except BaseException:
            return traceback.format_exc().rstrip()
        return ""

    async def _send(self, event: Event) -> None:
        expected = (f"{self._asked}.complete", f"{self._asked}.failed")
        if self._answer is None or self._answer.done() or event["type"] not in expected:
            raise RuntimeError(f"the app sent {event['type']!r} out of turn")
        self._answer.set_result(event)


def _message(answer: Event) -> str:
    return str(answer.get("message") or "it gave no reason").rstrip()
