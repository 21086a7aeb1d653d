"""What a worker's threads and tasks are doing, for the slow log and `fpm stacks`."""

import sys
import threading
import traceback
from collections.abc import Iterator
from itertools import islice
from types import FrameType
from typing import Any

from fpm.gateway.exchange import Exchange
from fpm.ipc.scoreboard import describe_request
from fpm.ipc.snapshot import Stack
from fpm.worker.switchboard import Switchboard

_DEPTH = 64
_MAX_TEXT = 100 * 1024  # so that all the stacks fit in one message


def request_stack(board: Switchboard, exchange: Exchange, depth: int) -> Stack:
    request = exchange.request
    shown = describe_request(request.line[:256], request.length, board.now - exchange.began)
    runner = board.runner_of(exchange)
    if isinstance(runner, int):
        return Stack(_thread_names().get(runner, "thread"), shown, _thread_frames(runner, depth))
    if hasattr(runner, "get_coro") and hasattr(runner, "get_name"):
        awaiting = [*_awaiting(runner.get_coro())]
        return Stack(runner.get_name(), shown, _describe(reversed(awaiting), depth))
    return Stack("not started", shown, [])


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


def _awaiting(coroutine: Any) -> Iterator[FrameType]:
    """Outermost first. A task's own get_stack() gives only the first of these."""
    while frame := getattr(coroutine, "cr_frame", None) or getattr(coroutine, "gi_frame", None):
        yield frame
        coroutine = getattr(coroutine, "cr_await", None) or getattr(coroutine, "gi_yieldfrom", None)


def _describe(frames: Iterator[FrameType], depth: int) -> list[str]:
    lines = (f"{f.f_code.co_name}() {f.f_code.co_filename}:{f.f_lineno}" for f in frames)
    return [
        line.encode(errors="backslashreplace").decode() for line in islice(lines, depth or None)
    ]
