"""Another process's CPU time, to the nanosecond. /proc counts it only in hundredths of a second."""

import time
from pathlib import Path

from fpm.system.cgroups import read_numbers

_SCHEDULER_CLOCK = 2  # CPUCLOCK_SCHED


def precise_cpu_seconds(pid: int) -> float | None:
    """The time of all its threads, without that of its children. None if it has gone."""
    try:
        # The id that clock_getcpuclockid(3) gives, which Python does not wrap.
        return time.clock_gettime(~pid << 3 | _SCHEDULER_CLOCK)
    except OSError:
        return None


def run_queue_seconds(pid: int) -> float:
    """How long its main thread has waited for a free CPU; 0 where the kernel does not count it."""
    numbers = read_numbers(Path(f"/proc/{pid}/schedstat"))
    return numbers[1] / 1e9 if len(numbers) > 1 else 0.0
