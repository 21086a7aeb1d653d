"""Starts, measures and ends trees of processes."""

import os
import signal
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

SERVER_CORE = min(os.sched_getaffinity(0))
LOAD_CORE = max(os.sched_getaffinity(0))
MIB = 2**20


class BenchError(Exception):
    """A measurement could not be made."""


def wait_until(condition: Callable[[], object], what: str, timeout: float = 30) -> None:
    deadline = time.monotonic() + timeout
    while not condition():
        if time.monotonic() > deadline:
            raise BenchError(f"waited {timeout:g} s for {what}")
        time.sleep(0.01)


def pinned(command: Sequence[str], core: int) -> list[str]:
    return ["taskset", "--cpu-list", str(core), *command]


@contextmanager
def running(
    command: Sequence[str], log: Path, env: Mapping[str, str] | None = None
) -> Iterator[psutil.Popen]:
    """Runs a command in its log's folder, and ends it with all its descendants afterwards."""
    with log.open("ab") as output:
        process = psutil.Popen(
            command,
            cwd=log.parent,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        yield process
    finally:
        # Nothing of a finished trial is worth a graceful stop. The group holds orphans too.
        members = family(process)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        for member in members:
            with suppress(psutil.NoSuchProcess):
                member.kill()
        process.wait()


def family(root: psutil.Process) -> list[psutil.Process]:
    try:
        return [root, *root.children(recursive=True)]
    except psutil.NoSuchProcess:
        return []


def own_cpu(process: psutil.Process) -> float:
    """CPU seconds of all the process's threads, past and present, to the nanosecond."""
    # The clock id that clock_getcpuclockid(3) gives; Python has no binding for it.
    return time.clock_gettime(~process.pid << 3 | 2)


def family_cpu(root: psutil.Process) -> float:
    """CPU seconds of a tree. Reaped children count through their parents, in clock ticks."""
    for _ in range(100):
        members = family(root)
        with suppress(psutil.NoSuchProcess, OSError):
            reaped = [member.cpu_times() for member in members]
            total = sum(map(own_cpu, members))
            # A child reaped meanwhile would be counted twice or not at all.
            if all(member.is_running() for member in members):
                return total + sum(t.children_user + t.children_system for t in reaped)
    raise BenchError("the server's processes change too fast to be measured")


def family_pss(root: psutil.Process) -> float:
    """MiB of memory, with each shared page divided among the processes that map it."""
    return sum(member.memory_full_info().pss for member in family(root)) / MIB


def status_figure(status: Path, name: str) -> int:
    fields = dict(line.split(":", 1) for line in status.read_text().splitlines())
    return int(fields[name].split()[0])


def family_wakeups(root: psutil.Process) -> int:
    """How often any thread of the tree has gone to sleep."""
    return sum(
        status_figure(status, "voluntary_ctxt_switches")
        for member in family(root)
        for status in Path(f"/proc/{member.pid}/task").glob("*/status")
    )


def watch_peak_memory(root: psutil.Process) -> Callable[[], float]:
    """Returns a function that gives the most MiB that any one process has added since."""
    folders = [Path(f"/proc/{member.pid}") for member in family(root)]
    for folder in folders:
        (folder / "clear_refs").write_text("5")  # Resets the high-water mark.
    before = {folder: status_figure(folder / "status", "VmHWM") for folder in folders}
    return lambda: max(status_figure(f / "status", "VmHWM") - before[f] for f in folders) / 1024
