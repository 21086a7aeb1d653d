"""Attributes of the calling process. Workers load this module, so it stays light."""

import contextlib
import os
import resource
import signal

from fpm.system.linux import prctl

_PR_SET_PDEATHSIG = 1
_PR_SET_DUMPABLE = 4
_PR_SET_CHILD_SUBREAPER = 36


def become_subreaper() -> None:
    """Become the parent of any descendant whose own parent dies."""
    prctl(_PR_SET_CHILD_SUBREAPER, 1)


def die_with_parent(enabled: bool) -> None:
    """Have the kernel send KILL when the parent dies. A fork or a change of user undoes this."""
    prctl(_PR_SET_PDEATHSIG, signal.SIGKILL if enabled else 0)


def set_dumpable(enabled: bool) -> None:
    """Allow or forbid core dumps, and tracing by other processes of the same user."""
    prctl(_PR_SET_DUMPABLE, enabled)


def raise_descriptor_limit() -> int:
    """Raise the soft limit on open files to the hard one, and return the limit in force."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError):  # the hard limit can exceed what fs.nr_open allows
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def keep_some_free_memory() -> None:
    """Once glibc has freed a block this large, it keeps twice as much for reuse.

    Otherwise it gives back each request's buffers, and the next request faults them in again.
    """
    bytes(1024 * 1024)


def describe_exit(wait_status: int) -> str:
    """Finish the sentence "child 123 ..." for a status from `os.waitpid`."""
    if os.WIFEXITED(wait_status):
        return f"exited with code {os.WEXITSTATUS(wait_status)}"
    number = os.WTERMSIG(wait_status)
    text = f"was killed by signal {number}"
    with contextlib.suppress(ValueError):  # real-time signals have no names
        text += f" ({signal.Signals(number).name})"
    return f"{text} and dumped core" if os.WCOREDUMP(wait_status) else text


def own_private_memory() -> int:
    """Bytes that this process shares with no other, or 0 where there is no /proc."""
    try:
        with open("/proc/self/smaps_rollup", "rb") as rollup:
            lines = [line.split() for line in rollup if line.startswith((b"Private_", b"SwapPss"))]
    except OSError:
        return 0
    return 1024 * sum(int(line[1]) for line in lines)
