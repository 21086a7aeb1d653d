"""The CPU and memory that this process and its children may use, in a container or not.

`root` is the folder that holds proc/ and sys/.
"""

import math
import os
from pathlib import Path
from typing import NamedTuple

from fpm.system.cgroups import folders, read_numbers, read_table

_ROOT = Path("/")
_BUSY_COLUMNS = (0, 1, 2, 5, 6, 7)  # of /proc/stat: user, nice, system, irq, softirq, steal


class _Quota(NamedTuple):
    cpus: float
    folder: Path


class _MemoryFiles(NamedTuple):
    limits: tuple[str, ...]
    usage: str
    reclaimable: tuple[str, ...]  # rows of memory.stat


_MEMORY_FILES = (
    _MemoryFiles(
        ("memory.max", "memory.high"),
        "memory.current",
        ("active_file", "inactive_file", "slab_reclaimable"),
    ),
    _MemoryFiles(
        ("memory.limit_in_bytes",),
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
    ),
)


def cpu_count(root: Path = _ROOT) -> int:
    """CPUs by affinity and cgroup quota. Part of a CPU counts as one."""
    quota = _tightest_quota(root)
    return math.ceil(quota.cpus) if quota else len(os.sched_getaffinity(0))


def cpu_seconds_used(root: Path = _ROOT) -> float:
    """A counter whose growth per second, divided by `cpu_count`, is 1 when no CPU is left."""
    quota = _tightest_quota(root)
    if quota and (used := _group_cpu_seconds(quota.folder, root)) is not None:
        # Scaled as cpu_count is rounded, or a quota of half a CPU would never look spent.
        return used * math.ceil(quota.cpus) / quota.cpus
    table = read_table(root / "proc/stat")
    rows = filter(None, (table.get(f"cpu{cpu}") for cpu in os.sched_getaffinity(0)))
    return sum(row[column] for row in rows for column in _BUSY_COLUMNS) / os.sysconf("SC_CLK_TCK")


def _tightest_quota(root: Path) -> _Quota | None:
    """The smallest quota, if it allows less than the affinity does."""
    quotas = []
    for folder in folders("cpu", root):
        allowance = read_numbers(folder / "cpu.max") or [
            *read_numbers(folder / "cpu.cfs_quota_us"),
            *read_numbers(folder / "cpu.cfs_period_us"),
        ]
        if len(allowance) == 2:
            quotas.append(_Quota(allowance[0] / allowance[1], folder))
    tightest = min(quotas, default=None)  # on a tie the ancestor, which counts siblings too
    return tightest if tightest and tightest.cpus < len(os.sched_getaffinity(0)) else None


def _group_cpu_seconds(folder: Path, root: Path) -> float | None:
    if microseconds := read_table(folder / "cpu.stat").get("usage_usec"):
        return microseconds[0] / 1e6
    # Version 1 counts in another controller, which may be mounted apart.
    for counting in (folder, *folders("cpuacct", root)):
        if nanoseconds := read_numbers(counting / "cpuacct.usage"):
            return nanoseconds[0] / 1e9
    return None


def available_memory(root: Path = _ROOT) -> int:
    """Bytes that can be taken before the host or a cgroup runs out. Cache counts as free."""
    room = [read_table(root / "proc/meminfo")["MemAvailable"][0] * 1024]
    for folder in folders("memory", root):
        for files in _MEMORY_FILES:
            limits = [limit for name in files.limits for limit in read_numbers(folder / name)]
            if limits:
                table = read_table(folder / "memory.stat")
                cache = sum(sum(table.get(name, ())) for name in files.reclaimable)
                held = max(0, sum(read_numbers(folder / files.usage)) - cache)
                room.append(min(limits) - held)
    return max(0, min(room))


def oom_kills(root: Path = _ROOT) -> int:
    """A counter of processes killed for lack of memory, in this cgroup or else on the host."""
    names = ("memory.events", "memory.oom_control")
    files = [folder / name for folder in folders("memory", root) for name in names]
    for file in (*files, root / "proc/vmstat"):
        if kills := read_table(file).get("oom_kill"):
            return kills[0]
    return 0
