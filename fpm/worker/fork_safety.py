"""What an imported app holds that forked workers must not share, and what they must renew."""

import atexit
import contextlib
import fcntl
import gc
import os
import random
import socket
import stat
import sys
import threading
import weakref
from collections.abc import Iterator
from typing import Any

from fpm.system.descriptors import borrowed_socket

_OS_ENTROPY = 2**96  # numpy draws 128 bits when it is given no seed

_unseeded: weakref.WeakSet[random.Random] = weakref.WeakSet()


def open_descriptors() -> set[int]:
    listed = map(int, os.listdir("/proc/self/fd"))
    return {fd for fd in listed if os.path.lexists(f"/proc/self/fd/{fd}")}


def find_unshareable(own_descriptors: set[int]) -> str | None:
    gc.collect()  # closes the files that nothing refers to
    for descriptor in sorted(open_descriptors() - own_descriptors):
        if finding := _describe_shared_state(descriptor):
            return finding
    for thread in threading.enumerate():
        if thread is not threading.main_thread():
            return f"a running thread ({thread.name})"
    if _has_native_threads():
        return "a thread that an extension module started"
    if any(generator is not _numpy_global() for generator in _unseeded_numpy_generators()):
        return "a numpy random generator with no seed"
    return None


def _describe_shared_state(descriptor: int) -> str | None:
    status = os.fstat(descriptor)
    if any(os.path.sameopenfile(descriptor, stream) for stream in (0, 1, 2)):
        return None
    if stat.S_ISREG(status.st_mode):
        flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
        if flags & os.O_APPEND and flags & os.O_ACCMODE == os.O_WRONLY:
            return None
        return f"an open file ({os.readlink(f'/proc/self/fd/{descriptor}')})"
    if stat.S_ISSOCK(status.st_mode):
        with contextlib.suppress(OSError), borrowed_socket(descriptor) as sock:
            if sock.getsockopt(socket.SOL_SOCKET, socket.SO_TYPE) != socket.SOCK_DGRAM:
                peer = sock.getpeername()
                name = (
                    f"{peer[0]}:{peer[1]}" if isinstance(peer, tuple) else peer or "a socket pair"
                )
                return f"a connection to {name}"
    return None


def _has_native_threads() -> bool:
    if len(os.listdir("/proc/self/task")) == 1:
        return False
    # A library that is ready for forks, as numpy's BLAS is, stops its threads at one.
    if (pid := os.fork()) == 0:
        os._exit(0)
    with contextlib.suppress(ChildProcessError):
        os.waitpid(pid, 0)
    # A thread that has been joined can stay listed for a moment.
    settling = threading.Event()
    return not any(
        len(os.listdir("/proc/self/task")) == 1 or settling.wait(0.005) for _ in range(20)
    )


@contextlib.contextmanager
def noting_unseeded_generators() -> Iterator[None]:
    """A random.Random does not remember whether it was given a seed."""
    seed = random.Random.seed

    def noting_seed(self: random.Random, a: Any = None, version: int = 2) -> None:
        with contextlib.suppress(TypeError):  # a subclass that cannot be hashed
            (_unseeded.add if a is None else _unseeded.discard)(self)
        seed(self, a, version)

    random.Random.seed = noting_seed  # type: ignore[method-assign]
    try:
        yield
    finally:
        random.Random.seed = seed  # type: ignore[method-assign]


def _numpy_global() -> Any:
    numpy_random = sys.modules.get("numpy.random")
    return numpy_random and numpy_random.get_bit_generator()


def _lacks_seed(generator: Any) -> bool:
    entropy = getattr(generator._seed_seq, "entropy", None)
    return isinstance(entropy, int) and entropy >= _OS_ENTROPY


def _unseeded_numpy_generators() -> list[Any]:
    if (numpy_random := sys.modules.get("numpy.random")) is None:
        return []
    kind = numpy_random.BitGenerator
    return [
        thing for thing in gc.get_objects() if issubclass(type(thing), kind) and _lacks_seed(thing)
    ]


def renew_after_fork() -> None:
    """Give a worker its own random sequences, and leave the template's clean-up to the template."""
    for generator in _unseeded:
        generator.seed()
    if (shared := _numpy_global()) is not None and _lacks_seed(shared):
        sys.modules["numpy.random"].seed()
    # Neither module has a public way to forget what was registered.
    atexit._clear()
    finalize: Any = weakref.finalize
    for record in finalize._registry.values():
        record.atexit = False
    finalize._registered_with_atexit = False
    # Its handler was registered by the import, but is what ends this worker's daemon processes.
    if (util := sys.modules.get("multiprocessing.util")) is not None:
        util.process._children.clear()
        atexit.register(util._exit_function)
