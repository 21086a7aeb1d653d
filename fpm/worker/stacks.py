"""What a worker's threads and tasks are doing, for the slow log and `fpm stacks`."""

import gc
import sys
import threading
import traceback
from collections.abc import Iterator
from itertools import islice
from types import CellType, FrameType
from typing import Any

from fpm.gateway.exchange import Exchange
from fpm.ipc.scoreboard import describe_request
from fpm.ipc.snapshot import RequestSnapshot, Stack
from fpm.worker.switchboard import Switchboard

_DEPTH = 64
_MAX_TEXT = 100 * 1024  # so that all the stacks fit in one message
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
    return Stack(task.get_name(), request, frames)


def main_stack(board: Switchboard, depth: int) -> Stack:
    main = threading.main_thread()
    for exchange in board.running:
        if board.runner_of(exchange) == main.ident:
            return request_stack(board, exchange, depth)
    return Stack(main.name, None, _thread_frames(main.ident or 0, depth))


def all_stacks(board: Switchboard) -> list[Stack]:
    """Each request, then the threads that run none: an ASGI app may have passed work to them."""
    stacks = [request_stack(board, exchange, _DEPTH) for exchange in islice(board.running, 500)]
    shown = {board.runner_of(exchange) for exchange in board.running}
    if not board.stalled_for(board.now):
        shown.add(threading.main_thread().ident)
    if board.running or board.stalled_for(board.now):
        stacks += [
            Stack(name, None, _thread_frames(ident, _DEPTH))
            for ident, name in _thread_names().items()
            if ident not in shown and not name.startswith("fpm-")
        ]
    room = _MAX_TEXT
    return [stack for stack in stacks if (room := room - len(repr(stack).encode())) > 0]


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


def _members(thing: Any) -> list[Any]:
    if attribute := _MEMBERS.get(type(thing).__name__):
        thing = getattr(thing, attribute, None)
        if attribute == "_threads" and len(thing or ()) > 1:
            return []  # an executor that all requests share
    return [*islice(thing, _MAX_DELEGATES)] if type(thing) in (list, set, tuple) else [thing]


def _describe(frames: Iterator[FrameType], depth: int) -> list[str]:
    lines = (f"{f.f_code.co_name}() {f.f_code.co_filename}:{f.f_lineno}" for f in frames)
    return [
        line.encode(errors="backslashreplace").decode() for line in islice(lines, depth or None)
    ]
