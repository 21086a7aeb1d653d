"""What a worker's threads and tasks are doing, for the slow log and `fpm stacks`."""

import gc
import sys
import threading
import traceback
from collections.abc import Iterator
from itertools import accumulate, islice
from types import CellType, FrameType
from typing import Any

from fpm.gateway.exchange import Exchange
from fpm.ipc.scoreboard import describe_request
from fpm.ipc.snapshot import RequestSnapshot, Stack
from fpm.worker.switchboard import Switchboard

_DEPTH = 64
_MAX_STACK = 28 * 1024  # bytes, so that four times this fits in one message
_POOL_FRAMES = 5  # the outermost of a thread, which belong to its executor
_MAX_DELEGATES = 8
# Where a task group, gather() and an executor keep what does their work.
_MEMBERS = {
    "TaskGroup": "_tasks",
    "_GatheringFuture": "_children",
    "ThreadPoolExecutor": "_threads",
}


def request_stack(board: Switchboard, exchange: Exchange, depth: int) -> Stack:
    request = exchange.request
    shown = describe_request(request.line[:256], request.length, board.now - exchange.began)
    runner = board.runner_of(exchange)
    if isinstance(runner, int):
        return Stack(_thread_names().get(runner, "thread"), shown, _thread_frames(runner, depth))
    if _is_task(runner):
        return _task_stack(runner, shown, depth)
    return Stack("not started", shown, [])


def _task_stack(task: Any, request: RequestSnapshot, depth: int) -> Stack:
    """Frameworks run a view in another task or a thread, so their frames follow the task's own."""
    frames = _task_frames(task, depth)
    found = [task]
    for each in found:
        for delegate in _delegates(each) if _is_task(each) else ():
            if delegate in found or len(found) > _MAX_DELEGATES:
                continue
            found.append(delegate)
            if _is_task(delegate):
                frames += [f"in task {delegate.get_name()}:", *_task_frames(delegate, depth)]
            else:
                frames += [f"in thread {delegate.name}:", *_thread_frames(delegate.ident, depth)]
    return Stack(task.get_name(), request, _shortened(frames))


def main_stack(board: Switchboard, depth: int) -> Stack:
    main = threading.main_thread()
    for exchange in board.running:
        if board.runner_of(exchange) == main.ident:
            return request_stack(board, exchange, depth)
    return Stack(main.name, None, _thread_frames(main.ident or 0, depth))


def all_stacks(board: Switchboard) -> list[Stack]:
    """What the event loop is running, each request, and then the threads that run none."""
    main = threading.main_thread().ident
    runners = {exchange: board.runner_of(exchange) for exchange in board.running}
    # The event loop is written in C, so while it waits, the innermost frame is its caller's.
    is_blocked = board.streams_bodies and "asgi_life.py" not in str(_thread_frames(main or 0, 1))
    stacks = [main_stack(board, _DEPTH)] if is_blocked else []
    exchanges = [e for e, runner in runners.items() if not (is_blocked and runner == main)]
    exchanges.sort(key=lambda exchange: exchange.status == 101)  # WebSockets say least
    requests = (request_stack(board, exchange, _DEPTH) for exchange in exchanges)
    stacks += _as_many_as_fit(requests, len(exchanges), "requests", _MAX_STACK * 2)
    if stacks:
        shown = {main, *runners.values()}
        others = [
            (ident, name)
            for ident, name in _thread_names().items()
            if ident not in shown and not name.startswith("fpm-")
        ]
        threads = (Stack(name, None, _thread_frames(ident, _DEPTH)) for ident, name in others)
        stacks += _as_many_as_fit(threads, len(others), "threads", _MAX_STACK)
    return stacks


def _as_many_as_fit(stacks: Iterator[Stack], count: int, what: str, room: int) -> list[Stack]:
    fitting: list[Stack] = []
    for stack in stacks:
        if (room := room - len(repr(stack).encode())) < 0:
            return [*fitting, Stack(f"and {count - len(fitting)} more {what}", None, [])]
        fitting.append(stack)
    return fitting


def _shortened(frames: list[str]) -> list[str]:
    sizes = accumulate(len(frame.encode()) + 4 for frame in frames)
    return [frame for frame, size in zip(frames, sizes, strict=True) if size < _MAX_STACK]


def _thread_names() -> dict[int, str]:
    return {thread.ident or 0: thread.name for thread in threading.enumerate()}


def _thread_frames(ident: int, depth: int) -> list[str]:
    frame = sys._current_frames().get(ident)
    return [] if frame is None else _describe((f for f, _ in traceback.walk_stack(frame)), depth)


def _is_task(thing: object) -> bool:
    # isinstance() would evaluate an app's lazy proxy, and WSGI workers do not import asyncio.
    asyncio = sys.modules.get("asyncio")
    return asyncio is not None and issubclass(type(thing), asyncio.Task)


def _task_frames(task: Any, depth: int) -> list[str]:
    if getattr(task.get_coro(), "cr_running", False):
        return _thread_frames(threading.main_thread().ident or 0, depth)
    return _describe(reversed([frame for _, frame in _awaiting(task)]), depth)


def _awaiting(task: Any) -> Iterator[tuple[object, FrameType]]:
    """Coroutines and their frames, outermost first. A task's get_stack() gives only the first."""
    coroutine = task.get_coro()
    while frame := getattr(coroutine, "cr_frame", None) or getattr(coroutine, "gi_frame", None):
        yield coroutine, frame
        coroutine = getattr(coroutine, "cr_await", None) or getattr(coroutine, "gi_yieldfrom", None)


def _delegates(task: Any) -> Iterator[Any]:
    """The live tasks and threads that a task awaits, or that its coroutines have as locals."""
    held = gc.get_referents(*(coroutine for coroutine, _ in _awaiting(task)))
    held += gc.get_referents(*(thing for thing in held if type(thing) is CellType))
    for thing in [getattr(task, "_fut_waiter", None), *held]:
        for member in _members(thing):
            if _is_task(member):
                if not member.done():
                    yield member
            elif issubclass(type(member), threading.Thread) and member.is_alive():
                yield member
    futures = {id(thing) for thing in held if type(thing) is sys.modules["asyncio"].Future}
    if futures:
        yield from _threads_that_hold(futures)


def _threads_that_hold(futures: set[int]) -> Iterator[threading.Thread]:
    """The thread of a shared pool that runs a call has the call's future at hand."""
    frames = sys._current_frames()
    for thread in threading.enumerate():
        frame = frames.get(thread.ident or 0)
        if frame and thread is not threading.main_thread() and not thread.name.startswith("fpm-"):
            outermost = [f for f, _ in traceback.walk_stack(frame)][-_POOL_FRAMES:]
            held = [thing for f in outermost for thing in [*f.f_locals.values()]]
            if not futures.isdisjoint(map(id, held + gc.get_referents(*held))):
                yield thread


def _members(thing: Any) -> list[Any]:
    if attribute := _MEMBERS.get(type(thing).__name__):
        thing = getattr(thing, attribute, None)
        if attribute == "_threads" and len(thing or ()) > 1:
            return []  # an executor that all requests share
    return [*islice(thing, _MAX_DELEGATES)] if type(thing) in (list, set, tuple) else [thing]


def _describe(frames: Iterator[FrameType], depth: int) -> list[str]:
    lines = (f"{f.f_code.co_name}() {f.f_code.co_filename}:{f.f_lineno}" for f in frames)
    texts = (line.encode(errors="backslashreplace").decode() for line in lines)
    return _shortened([*islice(texts, depth or None)])
