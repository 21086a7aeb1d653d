"""Putting views on a terminal or down a pipe, once or live."""

import io
import os
import select
import sys
import termios
import time
import tty
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from typing import Any

import msgspec
from rich.console import Console
from rich.text import Text

from fpm.cli.client import Client
from fpm.cli.readings import Reading, parse_readings
from fpm.cli.views import HISTORY, pool_lines, screen_lines, stack_lines
from fpm.ipc.snapshot import WorkerStacks


def print_status(status: dict[str, Any]) -> None:
    _print_cropped(_console(), (pool_lines([reading]) for reading in parse_readings(status)))


def print_stacks(document: dict[str, Any]) -> None:
    workers = msgspec.convert(document["workers"], list[WorkerStacks])
    blocks = [stack_lines(worker) for worker in workers] or [[Text("No worker is busy.")]]
    _console().print(_page(blocks), soft_wrap=True)


def watch(client: Client, interval: float, count: int | None) -> None:
    console = _console()
    with suppress(KeyboardInterrupt):
        if console.is_terminal and not console.is_dumb_terminal:
            with _keyboard() as wait, console.screen() as screen:
                for pools in islice(_histories(client, lambda: wait(interval)), count):
                    screen.update(_page([screen_lines(pools, console.height)]))
        else:
            for pools in islice(_histories(client, lambda: time.sleep(interval)), count):
                _print_cropped(console, map(pool_lines, pools))
                console.line()


def _console() -> Console:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a URI may not fit the terminal's encoding
    return Console()


def _print_cropped(console: Console, blocks: Iterable[list[Text]]) -> None:
    console.print(_page(blocks), no_wrap=True, overflow="ellipsis")


def _page(blocks: Iterable[list[Text]]) -> Text:
    return Text("\n\n", no_wrap=True, overflow="ellipsis").join(map(Text("\n").join, blocks))


def _histories(client: Client, pause: Callable[[], None]) -> Iterator[list[list[Reading]]]:
    """After each pause, every pool's recent readings."""
    known: dict[tuple[str, float], list[Reading]] = {}
    while True:
        earlier, known = known, {}
        for reading in parse_readings(client.get("/admin/status")):
            # A pool that was removed and added again has new totals.
            key = reading.pool.name, reading.pool.started_at
            known[key] = [*earlier.get(key, [])[-HISTORY:], reading]
        yield list(known.values())
        pause()


@contextmanager
def _keyboard() -> Iterator[Callable[[float], None]]:
    """Give a way to sleep that `q` interrupts, as Ctrl-C would."""
    if not sys.stdin.isatty():
        yield time.sleep
        return

    def wait(seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while select.select([sys.stdin], [], [], max(deadline - time.monotonic(), 0))[0]:
            if os.read(sys.stdin.fileno(), 1) in (b"q", b""):
                raise KeyboardInterrupt

    saved = termios.tcgetattr(sys.stdin)
    tty.setcbreak(sys.stdin)
    try:
        yield wait
    finally:
        termios.tcsetattr(sys.stdin, termios.TCSADRAIN, saved)
