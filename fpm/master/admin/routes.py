"""What each path of the admin API does."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar
from urllib.parse import parse_qsl

import msgspec

from fpm.ipc.snapshot import PoolSnapshot
from fpm.master.admin.exchange import Refusal, Reply, json_line
from fpm.master.controls import ControlError, Controls
from fpm.report.runtime import Usage, describe_pool, describe_workers
from fpm.system.usage import cpu_seconds, resident_memory

_JSON_LINES = "application/x-ndjson"
_TEXT = "text/plain; charset=utf-8"
_OK = json_line({"ok": True})
_WORKERS_PER_TURN = 16


class _Order(msgspec.Struct, forbid_unknown_fields=True):
    """A misspelt argument must not widen an order to every pool."""


class _Reload(_Order):
    pool: str | None = None
    stream: bool = False


class _Scale(_Order):
    workers: Annotated[int, msgspec.Meta(ge=1)]
    pool: str | None = None


class _Recycle(_Order):
    pool: str | None = None
    slot: Annotated[int, msgspec.Meta(ge=0)] | None = None


_AnyOrder = TypeVar("_AnyOrder", bound=_Order)


@dataclass(frozen=True)
class _Arguments:
    query: str
    body: bytes

    def parse(self, kind: type[_AnyOrder]) -> _AnyOrder:
        try:
            in_body = msgspec.json.decode(self.body or b"{}", type=dict[str, Any])
            in_query = dict(parse_qsl(self.query, keep_blank_values=True))
            return msgspec.convert(in_query | in_body, kind, strict=False)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise Refusal(400, f"bad arguments: {error}") from None


class Routes:
    def __init__(self, controls: Controls) -> None:
        self._controls = controls
        self._scraping = asyncio.Lock()
        self._views: dict[str, Callable[[], Awaitable[Reply]]] = {
            "/healthz": self._health,
            "/readyz": self._readiness,
            "/metrics": self._metrics,
            "/admin/runtime": self._runtime,
            "/admin/workers": self._workers,
            "/admin/status": self._status,
            "/admin/stacks": self._stacks,
        }
        self._orders: dict[str, Callable[[_Arguments], Awaitable[Reply]]] = {
            "/admin/reload": self._reload,
            "/admin/scale": self._scale,
            "/admin/recycle": self._recycle,
            "/admin/stop": self._stop,
        }

    async def answer(self, method: str, path: str, query: str, body: bytes) -> Reply:
        try:
            if path in self._views:
                _require(method, "GET", "HEAD")
                return await self._views[path]()
            if path in self._orders:
                _require(method, "POST")
                return await self._orders[path](_Arguments(query, body))
        except ControlError as error:
            raise Refusal(409, str(error)) from None
        raise Refusal(404, "no such path")

    async def _health(self) -> Reply:
        return Reply(200, b"ok\n", _TEXT)

    async def _readiness(self) -> Reply:
        if self._controls.is_ready():
            return Reply(200, b"ready\n", _TEXT)
        return Reply(503, b"not ready\n", _TEXT)

    async def _metrics(self) -> Reply:
        # Imported here, so that a master that nobody scrapes never holds prometheus_client.
        from fpm.report.metrics import CONTENT_TYPE, render_metrics

        # Anyone may scrape, so many at once must take no more of a turn than one does.
        async with self._scraping:
            pools = self._controls.snapshot()
            pieces = []
            for piece in render_metrics(pools, await _measure(pools)):
                pieces.append(piece)
                await asyncio.sleep(0)
        return Reply(200, b"".join(pieces), CONTENT_TYPE)

    async def _runtime(self) -> Reply:
        pools = [describe_pool(pool, time.time()) for pool in self._controls.snapshot()]
        return Reply(200, json_line({"pools": pools}))

    async def _workers(self) -> Reply:
        workers = [worker for pool in await self._pools() for worker in pool["workers"]]
        return Reply(200, json_line({"workers": workers}))

    async def _status(self) -> Reply:
        return Reply(200, json_line({"pools": await self._pools()}))

    async def _pools(self) -> list[dict[str, Any]]:
        pools, now = self._controls.snapshot(), time.time()
        usage = await _measure(pools)
        return [
            describe_pool(pool, now) | {"workers": describe_workers(pool, usage)} for pool in pools
        ]

    async def _stacks(self) -> Reply:
        return Reply(200, json_line({"workers": await self._controls.stacks()}))

    async def _reload(self, arguments: _Arguments) -> Reply:
        order = arguments.parse(_Reload)
        events = _reload_events(self._controls.reload(order.pool))
        if order.stream:
            return Reply(200, (json_line(event) async for event in events), _JSON_LINES)
        # A stream's status is sent before the outcome is known, which would fool `curl --fail`.
        story = [event async for event in events]
        return Reply(200 if story[-1]["ok"] else 500, b"".join(map(json_line, story)), _JSON_LINES)

    async def _scale(self, arguments: _Arguments) -> Reply:
        order = arguments.parse(_Scale)
        self._controls.scale(order.pool, order.workers)
        return Reply(200, _OK)

    async def _recycle(self, arguments: _Arguments) -> Reply:
        order = arguments.parse(_Recycle)
        self._controls.recycle(order.pool, order.slot)
        return Reply(200, _OK)

    async def _stop(self, arguments: _Arguments) -> Reply:
        arguments.parse(_Order)
        self._controls.stop()
        return Reply(200, _OK)


def _require(method: str, *allowed: str) -> None:
    if method not in allowed:
        raise Refusal(405, f"this path takes {allowed[0]}", [("Allow", ", ".join(allowed))])


async def _reload_events(progress: AsyncIterator[str]) -> AsyncIterator[dict[str, object]]:
    try:
        async for line in progress:
            yield {"progress": line}
    except ControlError as error:
        yield {"ok": False, "error": str(error)}
    else:
        yield {"ok": True}


async def _measure(pools: list[PoolSnapshot]) -> dict[int, Usage]:
    """Memory is the resident size: the kernel walks every page to find the private size."""
    usage = {}
    for pool in pools:
        for worker in pool.workers:
            usage[worker.pid] = Usage(resident_memory(worker.pid), cpu_seconds(worker.pid))
            if len(usage) % _WORKERS_PER_TURN == 0:
                await asyncio.sleep(0)
    return usage
