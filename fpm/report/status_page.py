"""php-fpm's status and ping pages, with the keys, order and types that its monitors parse."""

import json
import time
from collections.abc import Callable
from dataclasses import dataclass

from fpm.ipc.snapshot import PoolSnapshot, RequestSnapshot, WorkerSnapshot
from fpm.system.logfiles import printable

Page = tuple[list[tuple[str, str]], bytes]


@dataclass(frozen=True)
class _Moment:
    """A date for people and a Unix time for programs."""

    epoch: int


_Value = str | int | float | _Moment
_Record = dict[str, _Value]
_Renderer = Callable[[_Record, list[_Record] | None], str]

_PLAIN_TYPE = "text/plain;charset=UTF-8"
_NO_REQUEST = RequestSnapshot("-", "-", 0, 0.0)

# The names and types are php-fpm's, even where a counter is not a count.
_OPENMETRICS = {
    "start since": ("start_since", "counter", "Seconds since the pool started."),
    "accepted conn": ("accepted_connections", "counter", "Requests that workers answered."),
    "listen queue": ("listen_queue", "gauge", "Requests that wait for a worker."),
    "max listen queue": ("max_listen_queue", "counter", "The most requests that have waited."),
    "listen queue len": ("listen_queue_length", "gauge", "Requests that may wait."),
    "idle processes": ("idle_processes", "gauge", "Workers with no request."),
    "active processes": ("active_processes", "gauge", "Workers with a request."),
    "total processes": ("total_processes", "gauge", "Idle and active workers."),
    "max active processes": ("max_active_processes", "counter", "The most active at once."),
    "max children reached": ("max_children_reached", "counter", "Times that growth was capped."),
    "slow requests": ("slow_requests", "counter", "Requests past request_slowlog_timeout."),
}


def render_status(pool: PoolSnapshot, query: str, now: float) -> Page:
    asked = {pair.partition("=")[0] for pair in query.split("&")}
    content_type, render = next(
        (form for key, form in _FORMATS.items() if key in asked), (_PLAIN_TYPE, _plain)
    )
    # Monitors check that total = idle + active = the rows, and know no state for "starting".
    workers = [worker for worker in pool.workers if worker.state != "starting"]
    rows = [_worker_record(worker, now) for worker in workers] if "full" in asked else None
    return _page(content_type, render(_pool_record(pool, workers, now), rows))


def render_ping(response: str) -> Page:
    return _page(_PLAIN_TYPE, response)


def _page(content_type: str, body: str) -> Page:
    headers = [
        ("Expires", "Thu, 01 Jan 1970 00:00:00 GMT"),
        ("Cache-Control", "no-cache, no-store, must-revalidate, max-age=0"),
        ("Content-Type", content_type),
    ]
    return headers, body.encode()


def _pool_record(pool: PoolSnapshot, workers: list[WorkerSnapshot], now: float) -> _Record:
    active = sum(worker.state == "busy" for worker in workers)
    return {
        "pool": pool.name,
        "process manager": pool.process_manager,
        **_start(pool.started_at, now),
        "accepted conn": pool.requests_total,
        "listen queue": pool.queue_depth,
        "max listen queue": max(pool.queue_depth_peak, pool.queue_depth),
        "listen queue len": pool.queue_capacity,
        "idle processes": len(workers) - active,
        "active processes": active,
        "total processes": len(workers),
        "max active processes": max(pool.busy_peak, active),
        "max children reached": pool.max_children_reached_total,
        "slow requests": pool.slow_requests_total,
    }


def _worker_record(worker: WorkerSnapshot, now: float) -> _Record:
    request = worker.request or _NO_REQUEST
    return {
        "pid": worker.pid,
        "state": "Running" if worker.state == "busy" else "Idle",
        **_start(worker.started_at, now),
        "requests": worker.served_requests,
        "request duration": round(request.seconds * 1e6),
        "request method": request.method,
        "request URI": request.uri,
        "content length": request.content_length,
        "user": "-",
        "script": "-",
        "last request cpu": 0.0,  # not measured, nor is the memory
        "last request memory": 0,
    }


def _start(started_at: float, now: float) -> _Record:
    return {"start time": _Moment(int(started_at)), "start since": max(int(now - started_at), 0)}


def _for_people(value: _Value) -> str:
    if isinstance(value, _Moment):
        return time.strftime("%d/%b/%Y:%H:%M:%S %z", time.localtime(value.epoch))
    return f"{value:.2f}" if isinstance(value, float) else printable(str(value))


def _for_programs(value: _Value) -> str:
    return _for_people(value.epoch if isinstance(value, _Moment) else value)


def _plain(pool: _Record, workers: list[_Record] | None) -> str:
    blocks = (
        "".join(f"{key + ':':<22}{_for_people(value)}\n" for key, value in record.items())
        for record in (pool, *(workers or ()))
    )
    return f"\n{'*' * 24}\n".join(blocks)


def _json(pool: _Record, workers: list[_Record] | None) -> str:
    def literal(value: _Value) -> str:
        return json.dumps(value) if isinstance(value, str) else _for_programs(value)

    def members(record: _Record) -> str:
        return ",".join(f'"{key.lower()}":{literal(value)}' for key, value in record.items())

    if workers is None:
        return f"{{{members(pool)}}}"
    processes = ",".join(f"{{{members(worker)}}}" for worker in workers)
    return f'{{{members(pool)}, "processes":[{processes}]}}'


def _xml(pool: _Record, workers: list[_Record] | None) -> str:
    def elements(record: _Record) -> list[str]:
        return [
            _element(key.lower().replace(" ", "-"), _for_programs(value))
            for key, value in record.items()
        ]

    lines = ['<?xml version="1.0" ?>', "<status>", *elements(pool)]
    if workers is not None:
        processes = [f"<process>{''.join(elements(worker))}</process>" for worker in workers]
        lines += ["<processes>", *processes, "</processes>"]
    return "\n".join([*lines, "</status>"])


def _html(pool: _Record, workers: list[_Record] | None) -> str:
    def cell(value: _Value) -> str:
        return _element("td", _for_people(value))

    lines = [
        "<!DOCTYPE html>",
        '<html lang="en">',
        "<head><title>fpm status</title></head>",
        "<body>",
        "<table>",
        *(f"<tr>{_element('th', key)}{cell(value)}</tr>" for key, value in pool.items()),
        "</table>",
    ]
    table = []
    if workers:
        rows = [[_element("th", key.lower()) for key in workers[0]]]
        rows += [[cell(value) for value in worker.values()] for worker in workers]
        table = ['<table border="1">', *(f"<tr>{''.join(row)}</tr>" for row in rows), "</table>"]
    return "\n".join(lines) + "\n" + "\n".join(table) + "</body></html>"


def _element(tag: str, text: str) -> str:
    import html  # on use, for the size of its table of entities

    # XML forbids these two characters even when they are escaped.
    text = text.replace("\ufffe", r"\ufffe").replace("\uffff", r"\uffff")
    return f"<{tag}>{html.escape(text)}</{tag}>"


def _openmetrics(pool: _Record, workers: list[_Record] | None) -> str:
    metrics: list[tuple[str, str, str, _Value]] = [("up", "gauge", "The pool answers.", 1)]
    metrics += [(*metric, pool[key]) for key, metric in _OPENMETRICS.items()]
    blocks = (
        f"# HELP phpfpm_{name} {text}\n# TYPE phpfpm_{name} {kind}\nphpfpm_{name} {value}\n"
        for name, kind, text, value in metrics
    )
    return "".join(blocks) + "# EOF\n"


# In php-fpm's order of precedence.
_FORMATS: dict[str, tuple[str, _Renderer]] = {
    "html": ("text/html;charset=UTF-8", _html),
    "xml": ("text/xml;charset=UTF-8", _xml),
    "json": ("application/json", _json),
    "openmetrics": ("application/openmetrics-text; version=1.0.0; charset=utf-8", _openmetrics),
}
