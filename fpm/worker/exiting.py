"""The end of a template or a worker, without the interpreter's own teardown."""

import atexit
import contextlib
import gc
import io
import os
import sys
import threading
import weakref
from typing import IO, Any, NoReturn

_BUFFERED = frozenset({io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom})

_files: weakref.WeakSet[IO[Any]] = weakref.WeakSet()


def find_open_files() -> None:
    """Also call this before gc.freeze(), which hides them."""
    _files.update(thing for thing in gc.get_objects() if type(thing) in _BUFFERED)


def flush_files() -> None:
    for file in (*_files, sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            file.flush()


def discard_output() -> None:
    """Once the master has gone, a print() must not fail the request that makes it."""
    with contextlib.suppress(OSError), open(os.devnull, "wb") as null:
        for stream in (1, 2):
            os.dup2(null.fileno(), stream)


def exit_process(code: int, wait_for_threads: bool = False) -> NoReturn:
    """Do what the interpreter does at its exit, short of tearing down every shared object."""
    with contextlib.suppress(Exception):
        if wait_for_threads:
            threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    # These two flush at exit by handlers that belong to the template.
    for module, flush in (("sentry_sdk", "flush"), ("logging", "shutdown")):
        with contextlib.suppress(Exception):
            if module in sys.modules:
                getattr(sys.modules[module], flush)()
    find_open_files()
    flush_files()
    os._exit(code)
