"""The directives for how many workers a pool has, and when they are replaced."""

# ruff: noqa: RUF009 (`directive` returns a dataclass field)

from dataclasses import dataclass
from typing import Literal, get_args

from fpm.config.declaration import directive
from fpm.config.kinds import SIZE, TIME, choice, integer

ProcessManager = Literal["static", "dynamic", "ondemand", "adaptive"]


@dataclass(frozen=True, kw_only=True)
class Scaling:
    """Number of workers"""

    pm: ProcessManager = directive(
        "pm",
        choice(*get_args(ProcessManager)),
        "static",
        "`static` keeps a fixed number of workers, `dynamic` keeps some spare, `ondemand` starts "
        "them as requests come, and `adaptive` follows queue wait and latency.",
    )
    pm_max_children: int = directive(
        "pm.max_children",
        integer(1),
        0,
        "The number of workers in a static pool, and the most in the others, which must set it. "
        "`--workers` also makes the pool static.",
        flags=("-w", "--workers"),
        variable="WEB_CONCURRENCY",
        shown_default="by CPUs and memory, at most 8",
    )
    threads: int = directive(
        "threads", integer(1), "1", "Concurrent WSGI requests per worker.", flags=("--threads",)
    )
    pm_start_servers: int = directive(
        "pm.start_servers",
        integer(),
        "0",
        "`dynamic`: workers at start.",
        shown_default="midway between the next two",
    )
    pm_min_spare_servers: int = directive(
        "pm.min_spare_servers",
        integer(),
        "0",
        "`dynamic`: fewest idle workers.",
        shown_default="required",
    )
    pm_max_spare_servers: int = directive(
        "pm.max_spare_servers",
        integer(),
        "0",
        "`dynamic`: most idle workers.",
        shown_default="required",
    )
    pm_max_spawn_rate: int = directive(
        "pm.max_spawn_rate",
        integer(1),
        "32",
        "`dynamic`, `ondemand` and `adaptive`: most workers started at once.",
    )
    pm_process_idle_timeout: float = directive(
        "pm.process_idle_timeout", TIME, "10s", "`ondemand`: a worker idle for this long retires."
    )
    pm_min_children: int = directive(
        "pm.min_children", integer(), "1", "`adaptive`: fewest workers."
    )
    pm_target_wait: float = directive(
        "pm.target_wait", TIME, "50ms", "`adaptive`: grow when requests wait longer than this."
    )
    pm_target_latency: float = directive(
        "pm.target_latency", TIME, "0", "`adaptive`: grow when requests take longer than this."
    )
    pm_scale_step: int = directive(
        "pm.scale_step", integer(1), "2", "`adaptive`: workers added in one step."
    )
    pm_cooldown: float = directive(
        "pm.cooldown", TIME, "60s", "`adaptive`: calm time before the pool shrinks."
    )


@dataclass(frozen=True, kw_only=True)
class Recycling:
    """Replacing workers"""

    pm_max_requests: int = directive(
        "pm.max_requests",
        integer(),
        "0",
        "Replace a worker after this many requests.",
        flags=("--max-requests",),
    )
    pm_max_memory: int = directive(
        "pm.max_memory", SIZE, "0", "Replace a worker whose private memory passes this."
    )
    pm_max_lifetime: float = directive(
        "pm.max_lifetime", TIME, "0", "Replace a worker of this age."
    )
    pm_start_timeout: float = directive(
        "pm.start_timeout", TIME, "120s", "For a template or a worker to become ready."
    )
    pm_drain_timeout: float = directive(
        "pm.drain_timeout", TIME, "10m", "How long a retiring worker may finish its work."
    )
    pm_max_draining: int = directive(
        "pm.max_draining",
        integer(),
        "0",
        "How many workers may be retiring at once.",
        shown_default="`pm.max_children`",
    )
    pm_restart_backoff: float = directive(
        "pm.restart_backoff",
        TIME,
        "500ms",
        "Delay after repeated crashes or failed starts. It doubles each time, and a healthy run "
        "resets it.",
    )
    pm_restart_backoff_max: float = directive(
        "pm.restart_backoff_max", TIME, "8s", "The longest such delay."
    )
