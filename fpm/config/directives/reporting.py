"""The directives for a pool's status page and logs."""

# ruff: noqa: RUF009 (`directive` returns a dataclass field)

from dataclasses import dataclass

from fpm.config.declaration import directive
from fpm.config.kinds import ACCESS_FORMAT, LOG, PAGE, SWITCH, TIME, integer, list_of, matching
from fpm.config.listen import LISTEN, Listen


@dataclass(frozen=True, kw_only=True)
class Reporting:
    """Status and logs"""

    pm_status_path: str = directive("pm.status_path", PAGE, "", "URL path of the status page.")
    pm_status_listen: Listen | None = directive(
        "pm.status_listen", LISTEN, None, "A separate address for the status and ping pages."
    )
    ping_path: str = directive("ping.path", PAGE, "", "URL path of the ping page.")
    ping_response: str = directive(
        "ping.response", matching("text", r".+", "some text"), "pong", "Its body."
    )
    access_log: str = directive(
        "access.log", LOG, "", "File for the access log; `-` is stdout.", flags=("--access-log",)
    )
    access_format: str = directive(
        "access.format",
        ACCESS_FORMAT,
        "combined",
        "`combined`, `json`, or text with php-fpm's `%` placeholders.",
        file_default='%R - %u %t "%m %r" %s',
    )
    access_suppress_path: tuple[str, ...] = directive(
        "access.suppress_path",
        list_of(matching("URL path", r"/.*", "a path such as /health")),
        "",
        "Paths left out of the access log, for a GET or HEAD with no query or body that succeeds.",
    )
    slowlog: str = directive(
        "slowlog", LOG, "", "File for the stacks of slow requests.", shown_default="`error_log`"
    )
    request_slowlog_timeout: float = directive(
        "request_slowlog_timeout", TIME, "0", "A request is slow once it has run for this long."
    )
    request_slowlog_trace_depth: int = directive(
        "request_slowlog_trace_depth", integer(1), "20", "Most frames in such a stack."
    )
    catch_workers_output: bool = directive(
        "catch_workers_output",
        SWITCH,
        "yes",
        "Log what workers write to stdout and stderr, rather than discard it.",
    )
    decorate_workers_output: bool = directive(
        "decorate_workers_output",
        SWITCH,
        "no",
        "Put the time, pool and pid before each such line.",
        file_default="yes",
    )
