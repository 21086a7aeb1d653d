"""ASGI's lifespan scope: the app's own start-up and shutdown, once in each worker."""

import asyncio
from typing import Any

from fpm.gateway.exchange import Reporter
from fpm.gateway.loading import LoadError, app_traceback
from fpm.gateway.scope import AsgiApp, Event


class OutOfTurn(RuntimeError):
    """What an app that takes every scope for HTTP is told."""


class Lifespan:
    def __init__(self, app: AsgiApp, mode: str, report: Reporter) -> None:
        self.state: dict[str, Any] = {}
        self._app = app
        self._mode = mode
        self._report = report
        self._events: asyncio.Queue[Event] = asyncio.Queue()
        self._asked = ""
        self._answer: asyncio.Future[Event] | None = None
        self._task: asyncio.Task[BaseException | None] | None = None
        self._is_running = False  # the app has started, and has reported no failure since

    async def start(self) -> None:
        if self._mode == "off":
            return
        self._task = asyncio.create_task(self._run(), name="lifespan")
        answer = await self._ask("lifespan.startup", self._task)
        if answer is None:
            self._do_without(self._task.result())
        elif answer["type"].endswith(".failed"):
            raise LoadError(f"the app's lifespan startup failed: {_message(answer)}")

    def _do_without(self, error: BaseException | None) -> None:
        if self._mode == "on":
            ending = app_traceback(error) if error else "it returned"
            raise LoadError(f"the app did not answer lifespan.startup: {ending}")
        if error is None or isinstance(error, OutOfTurn) or not self._events.empty():
            self._report("info", "serving without lifespan, which the app does not support")
        else:
            # It took the event, so this is more likely a fault in its start-up.
            self._report(
                "warning",
                f"serving without lifespan, since the app's startup raised {error!r}; "
                "with lifespan = on, that fails the start",
            )

    async def stop(self) -> None:
        if self._task is not None and self._is_running:
            await self._ask("lifespan.shutdown", self._task)

    async def _ask(self, kind: str, task: asyncio.Future[Any]) -> Event | None:
        """The app's answer, or None if it ended without one."""
        self._asked = kind
        answer = self._answer = asyncio.get_running_loop().create_future()
        self._events.put_nowait({"type": kind})
        await asyncio.wait([answer, task], return_when=asyncio.FIRST_COMPLETED)
        return answer.result() if answer.done() else None

    async def _run(self) -> BaseException | None:
        """Return what the app raises."""
        scope = {
            "type": "lifespan",
            "asgi": {"version": "3.0", "spec_version": "2.0"},
            "state": self.state,
        }
        try:
            await self._app(scope, self._events.get, self._send)
        except BaseException as error:
            if self._is_running and not isinstance(error, asyncio.CancelledError):
                self._report("error", f"the app's lifespan failed\n{app_traceback(error)}")
            return error
        return None

    async def _send(self, event: Event) -> None:
        kind = event["type"]
        is_answer = kind in (f"{self._asked}.complete", f"{self._asked}.failed")
        # Starlette sends this unasked, when a task that the lifespan started fails.
        has_failed = kind == "lifespan.shutdown.failed" and self._is_running
        if is_answer and self._answer is not None and not self._answer.done():
            self._answer.set_result(event)
        elif not has_failed:
            raise OutOfTurn(f"the app sent {kind!r} out of turn")
        self._is_running = kind == "lifespan.startup.complete"
        if has_failed:
            self._report("error", f"the app's lifespan shutdown failed: {_message(event)}")


def _message(answer: Event) -> str:
    return str(answer.get("message") or "it gave no reason").rstrip()
