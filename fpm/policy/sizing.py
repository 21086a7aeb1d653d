"""Pool sizes from measurements: the default worker count, and the advice of `fpm size`."""

from dataclasses import dataclass
from math import ceil, sqrt
from textwrap import wrap

DEFAULT_MOST = 8
MEMORY_SHARE = 0.8  # workers grow beyond their measured size, and the page cache needs room
SUPERUSER_CONNECTIONS = 3  # PostgreSQL's default superuser_reserved_connections
LEAST_CPU_SHARE = 0.005  # below this, a measurement is mostly clock error
MANY_WORKERS_PER_CPU = 8


@dataclass(frozen=True, slots=True)
class Measurement:
    interface: str  # "wsgi" or "asgi"
    shared_memory: int  # bytes that the template holds for all workers
    worker_memory: int  # private bytes of one worker
    cpu_share: float | None  # of a request's time; None if no URL was requested
    request_seconds: float | None = None


@dataclass(frozen=True, slots=True)
class Machine:
    cpus: int
    available_memory: int


@dataclass(frozen=True, slots=True)
class Advice:
    workers: int
    threads: int
    max_draining: int
    db_pool_size: int | None  # connections per worker; None if no limit was given or none fits
    fits: bool  # False if even one worker exceeds the memory or the database's limit
    reasons: tuple[str, ...]


def default_workers(
    interface: str, cpus: int, available_memory: int, worker_memory: int
) -> tuple[int, str]:
    """The count for a pool that names none, and the reason for it."""
    if interface == "asgi":
        count, reason = cpus, f"one per CPU, with {_count(cpus, 'CPU')}"
    else:
        count, reason = 2 * cpus + 1, f"2 x {_count(cpus, 'CPU')} + 1"
    if count > DEFAULT_MOST:
        count, reason = DEFAULT_MOST, f"the most by default, with {cpus} CPUs"
    # One worker's worth stays free for the successor in a rolling replacement.
    if worker_memory and (fit := _processes_in(available_memory, worker_memory) - 1) < count:
        count = max(fit, 1)
        reason = f"limited by memory: {_mib(available_memory)} free, {_mib(worker_memory)} each"
    return count, reason


def recommend(
    measurement: Measurement,
    machine: Machine,
    threads: int = 1,
    db_max_connections: int | None = None,
    hosts: int = 1,
) -> Advice:
    """Size a static pool for one of `hosts` like machines that share a database."""
    if measurement.interface == "asgi":
        threads = 1
    wanted, reason = _workers_for_cpus(measurement, machine.cpus, threads)
    reasons = [reason]

    # A reload holds the old and the new template at once.
    processes = _processes_in(
        machine.available_memory, max(measurement.worker_memory, 1), 2 * measurement.shared_memory
    )
    fits = processes >= 2
    workers, draining = _split(wanted, processes)
    reasons.append(_memory_reason(measurement, machine, wanted, processes))

    pool_size = None
    if db_max_connections is not None:
        per_host = (db_max_connections - SUPERUSER_CONNECTIONS) // hosts
        # The template takes one worker's share, since an app may connect while it is imported.
        processes = min(workers + draining, per_host // threads - 1)
        if processes < 2:
            fits = False
            reasons.append(_no_database_fit(db_max_connections, hosts, threads))
        else:
            uncut = workers
            workers, draining = _split(workers, processes)
            holders = workers + draining + 1
            pool_size = per_host // holders if measurement.interface == "asgi" else threads
            reasons.append(
                f"Database: give each worker a pool of at most {_count(pool_size, 'connection')}, "
                f"overflow included. During a reload, {_count(hosts, 'host')} x "
                f"({_count(workers, 'worker')} + {draining} draining + 1 template) x {pool_size} "
                f"= {hosts * holders * pool_size} of {db_max_connections} connections, and "
                f"{SUPERUSER_CONNECTIONS} are reserved for superusers. "
                "Other clients of the database are not counted."
            )
            if workers < uncut:
                reasons.append(
                    f"The database's limit cuts the workers from {uncut} to {workers}, which "
                    "costs throughput. Raise it, or put a pooler such as PgBouncer in front."
                )
    return Advice(workers, threads, draining, pool_size, fits, tuple(reasons))


def render_advice(advice: Advice, pool: str = "www") -> str:
    """A section for a pool file, with the reasoning as comments."""
    lines = [f"[{pool}]"]
    for reason in advice.reasons:
        lines += wrap(reason, 88, initial_indent="; ", subsequent_indent=";   ")
    lines += [
        "pm = static",
        f"pm.max_children = {advice.workers}",
        f"pm.max_draining = {advice.max_draining}",
    ]
    if advice.threads > 1:
        lines.append(f"threads = {advice.threads}")
    return "\n".join(lines) + "\n"


def _workers_for_cpus(measurement: Measurement, cpus: int, threads: int) -> tuple[int, str]:
    machine = _count(cpus, "CPU")
    if measurement.interface == "asgi":
        return cpus + 1, f"CPU: an ASGI worker overlaps its own waiting, so {machine} + 1."
    if measurement.cpu_share is None:
        workers = max(ceil((2 * cpus + 1) / threads), cpus + 1)
        return workers, (
            f"CPU: no request was measured, so this assumes that half of one is waiting: "
            f"{workers} workers for {machine}. Pass --url to measure it."
        )

    share = min(max(measurement.cpu_share, LEAST_CPU_SHARE), 1)
    # On average this many requests keep the CPUs busy. The number of them that are waiting varies
    # by about its square root, so that many more keep the CPUs busy nearly all the time.
    average = cpus / share
    requests = round(average + max(sqrt(average - cpus), 1))
    workers = max(ceil(requests / threads), cpus + 1)
    took = f" {measurement.request_seconds * 1000:.1f} ms" if measurement.request_seconds else ""
    reason = (
        f"CPU: a request spends {measurement.cpu_share:.0%} of its{took or ' time'} on the CPU, "
        f"so it takes {requests} at once to keep {machine} busy: {workers} workers"
    )
    reason += f" of {threads} threads." if threads > 1 else "."
    if workers > MANY_WORKERS_PER_CPU * cpus:
        reason += (
            " That assumes that what the app waits for keeps up."
            " More threads would do the same in less memory."
        )
    return workers, reason


def _processes_in(available_memory: int, worker_memory: int, set_aside: int = 0) -> int:
    return (int(available_memory * MEMORY_SHARE) - set_aside) // worker_memory


def _split(wanted: int, processes: int) -> tuple[int, int]:
    """Share a budget of processes between workers, which come first, and draining workers."""
    workers = max(min(wanted, processes - 1), 1)
    return workers, max(min(workers // 4, processes - workers), 1)


def _memory_reason(measurement: Measurement, machine: Machine, wanted: int, processes: int) -> str:
    figures = (
        f"Memory: {_mib(measurement.shared_memory)} shared (twice during a reload) and "
        f"{_mib(measurement.worker_memory)} a worker, in {MEMORY_SHARE:.0%} of the "
        f"{_mib(machine.available_memory)} available."
    )
    if processes < 2:
        return f"{figures} No size fits: there is no room for one worker and its successor."
    if processes <= wanted:
        return f"{figures} That cuts the workers from {wanted} to {processes - 1}."
    return f"{figures} There is room for {_count(processes - 1, 'worker')}."


def _no_database_fit(limit: int, hosts: int, threads: int) -> str:
    least = hosts * 3 * threads + SUPERUSER_CONNECTIONS
    return (
        f"Database: no size fits in {_count(limit, 'connection')}. The smallest pool needs "
        f"{least}: {_count(hosts, 'host')} x (1 worker + its successor + 1 template) x "
        f"{_count(threads, 'thread')}, and {SUPERUSER_CONNECTIONS} for superusers. Raise the "
        "limit, or put a pooler such as PgBouncer in front. The sizes below ignore the limit."
    )


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"


def _mib(size: int) -> str:
    return f"{size / 2**20:.0f} MiB"
