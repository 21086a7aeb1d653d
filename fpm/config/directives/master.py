"""The directives of `[global]`."""

# ruff: noqa: RUF009 (`directive` returns a dataclass field)

from dataclasses import dataclass
from typing import Literal, get_args

from fpm.config import kinds
from fpm.config.declaration import directive
from fpm.config.kinds import LOG, PATH, SWITCH, TIME, choice, integer
from fpm.config.listen import HTTP_ADDRESS
from fpm.system.address import Address

LogLevel = Literal["alert", "error", "warning", "notice", "info", "debug"]

_FACILITIES = (
    *("auth", "authpriv", "cron", "daemon", "ftp", "kern", "lpr", "mail", "news", "syslog"),
    *("user", "uucp", *(f"local{number}" for number in range(8))),
)


@dataclass(frozen=True, kw_only=True)
class GlobalSettings:
    """The master"""

    pid: str = directive("pid", PATH, "", "File for the master's pid.", flags=("-g", "--pid"))
    daemonize: bool = directive("daemonize", SWITCH, "no", "Run in the background.")
    error_log: str = directive(
        "error_log", LOG, "", "File for fpm's own log, or `syslog`.", shown_default="stderr"
    )
    log_level: LogLevel = directive(
        "log_level",
        choice(*get_args(LogLevel), aliases={"warn": "warning"}),
        "notice",
        "The least severe messages that are logged.",
    )
    log_limit: int = directive("log_limit", integer(512), "1024", "Most characters in a log line.")
    syslog_ident: str = directive("syslog.ident", kinds.TOKEN, "fpm", "Program name in syslog.")
    syslog_facility: str = directive(
        "syslog.facility", choice(*_FACILITIES), "daemon", "Facility in syslog."
    )
    event_log: str = directive("event_log", LOG, "", "File for lifecycle events, as JSON lines.")
    admin_listen: Address | None = directive(
        "admin.listen", HTTP_ADDRESS, None, "Where the admin API, metrics and probes are served."
    )
    admin_token: str = directive(
        "admin.token",
        kinds.TOKEN,
        "",
        "Bearer token for `/admin/*`. Without one, those paths are off on TCP.",
        secret=True,
    )
    stop_delay: float = directive(
        "stop_delay",
        TIME,
        "0",
        "After TERM, fail `/readyz` but serve on for this long, while a load balancer catches up.",
    )
    process_control_timeout: float = directive(
        "process_control_timeout", TIME, "30s", "How long workers may finish their work at stop."
    )
    emergency_restart_threshold: int = directive(
        "emergency_restart_threshold",
        integer(),
        "0",
        "Reload when this many workers die of SIGSEGV or SIGBUS within the interval below.",
    )
    emergency_restart_interval: float = directive(
        "emergency_restart_interval", TIME, "0", "The span in which those deaths are counted."
    )
    process_max: int = directive("process.max", integer(), "0", "Most workers in all pools.")
    process_priority: int | None = directive(
        "process.priority",
        kinds.PRIORITY,
        None,
        "Nice value of the master, from -19 to 20.",
        shown_default="inherited",
    )
    rlimit_files: int | None = directive(
        "rlimit_files",
        kinds.FILES_RLIMIT,
        None,
        "Limit on the master's open descriptors.",
        shown_default="inherited",
    )
    rlimit_core: int | None = directive(
        "rlimit_core",
        kinds.RLIMIT,
        None,
        "Limit on the master's core dump in bytes, or `unlimited`.",
        shown_default="inherited",
    )
    systemd_interval: float = directive(
        "systemd_interval", TIME, "10s", "Time between status reports to systemd."
    )
