"""The directives for a pool's sockets and for the requests that arrive on them."""

# ruff: noqa: RUF009 (`directive` returns a dataclass field)

from dataclasses import dataclass
from typing import Literal, get_args

from fpm.config.declaration import directive
from fpm.config.kinds import ACCOUNT, MODE, SIZE, SWITCH, TIME, choice, integer, list_of, networks
from fpm.config.listen import LISTEN, Listen, Protocol

HttpParser = Literal["httptools", "h11"]


@dataclass(frozen=True, kw_only=True)
class Sockets:
    """Sockets and trust"""

    listen: tuple[Listen, ...] = directive(
        "listen",
        list_of(LISTEN),
        "127.0.0.1:8000",
        "Where to listen: `host:port`, `[v6]:port`, `port` (all interfaces), `/path`, "
        "`unix:path` or `fd://N`. A leading `http://`, `fastcgi://` or `uwsgi://` fixes the "
        "protocol.",
        flags=("-b", "--listen", "--bind"),
        variable="PORT",
    )
    listen_protocol: Protocol = directive(
        "listen.protocol",
        choice(*get_args(Protocol)),
        "auto",
        "`auto` serves HTTP, and also FastCGI on unix sockets and on a pool file's TCP address "
        "that is on loopback or has `listen.allowed_clients`.",
    )
    listen_backlog: int = directive(
        "listen.backlog", integer(-1), "-1", "The kernel's queue of connections; -1 is its most."
    )
    listen_owner: str = directive(
        "listen.owner", ACCOUNT, "", "Owner of a unix socket.", shown_default="the master's"
    )
    listen_group: str = directive(
        "listen.group", ACCOUNT, "", "Group of a unix socket.", shown_default="the master's"
    )
    listen_mode: int = directive("listen.mode", MODE, "0660", "Permissions of a unix socket.")
    listen_acl_users: tuple[str, ...] = directive(
        "listen.acl_users",
        list_of(ACCOUNT, commas=True),
        "",
        "Users whom an ACL lets use a unix socket. It replaces `listen.owner` and `listen.group`.",
    )
    listen_acl_groups: tuple[str, ...] = directive(
        "listen.acl_groups", list_of(ACCOUNT, commas=True), "", "The same for groups."
    )
    listen_allowed_clients: tuple[str, ...] = directive(
        "listen.allowed_clients",
        networks(),
        "",
        "The only peers that may connect over TCP.",
        shown_default="all peers",
    )
    listen_proxy_protocol: bool = directive(
        "listen.proxy_protocol", SWITCH, "no", "Expect a PROXY v1 or v2 header."
    )
    trusted_proxies: tuple[str, ...] = directive(
        "trusted_proxies",
        networks("unix", "*"),
        "",
        "Peers whose `X-Forwarded-For` and `X-Forwarded-Proto` count: networks, `unix` or `*`.",
    )
    trusted_scheme_proxies: tuple[str, ...] = directive(
        "trusted_scheme_proxies",
        networks("unix", "*"),
        "unix, 127.0.0.0/8, ::1",
        "Peers whose `X-Forwarded-Proto` alone counts.",
        variable="FORWARDED_ALLOW_IPS",
        variable_text="unix, {}",
    )
    trust_remote_user: bool = directive(
        "trust_remote_user",
        SWITCH,
        "no",
        "Pass on a FastCGI or uwsgi peer's `REMOTE_USER`. nginx fills it from a header that it "
        "has not checked, unless `auth_basic` is on.",
    )


@dataclass(frozen=True, kw_only=True)
class Requests:
    """Requests and their limits"""

    http_parser: HttpParser = directive(
        "http.parser", choice(*get_args(HttpParser)), "httptools", "`h11` is pure Python."
    )
    keepalive_timeout: float = directive(
        "keepalive_timeout",
        TIME,
        "75s",
        "How long an idle connection stays open. Keep it above the proxy's, so that the proxy "
        "closes first.",
    )
    request_read_timeout: float = directive(
        "request.read_timeout",
        TIME,
        "60s",
        "For a whole request head, and for silence within a body.",
    )
    request_write_timeout: float = directive(
        "request.write_timeout", TIME, "60s", "For a client that takes none of the response."
    )
    request_max_head: int = directive(
        "request.max_head", SIZE, "64K", "Largest request head; 431 beyond it."
    )
    request_max_headers: int = directive(
        "request.max_headers", integer(), "256", "Most fields in a request head; 431 beyond it."
    )
    request_max_body: int = directive(
        "request.max_body", SIZE, "1G", "Largest request body; 413 beyond it."
    )
    request_max_spool: int = directive(
        "request.max_spool", SIZE, "2G", "Disk for the pool's buffered bodies; 503 beyond it."
    )
    timeout: float = directive(
        "timeout",
        TIME,
        "60s",
        "End a WSGI call that neither reads, writes nor returns for this long, or an event loop "
        "blocked for this long. A stream that keeps sending is safe.",
        flags=("--timeout",),
        file_default="0",
    )
    request_terminate_timeout: float = directive(
        "request_terminate_timeout", TIME, "0", "End a request that has run for this long."
    )
    request_terminate_timeout_track_finished: bool = directive(
        "request_terminate_timeout_track_finished",
        SWITCH,
        "no",
        "Apply that limit to work after the response too.",
    )
    queue_capacity: int = directive(
        "queue.capacity", integer(), "4096", "Requests that may wait for a worker; 503 beyond it."
    )
    queue_timeout: float = directive(
        "queue.timeout", TIME, "60s", "How long they may wait; 504 beyond it."
    )
    max_concurrency: int = directive(
        "max_concurrency", integer(), "0", "ASGI requests in flight per worker; the rest queue."
    )
    max_connections: int = directive(
        "max_connections",
        integer(),
        "0",
        "Open connections per worker; 0 is as many as the descriptor limit allows.",
    )
    websocket_max_message: int = directive(
        "websocket.max_message", SIZE, "16M", "Largest WebSocket message from a client."
    )
    websocket_ping_interval: float = directive(
        "websocket.ping_interval", TIME, "20s", "Time between pings to a WebSocket client."
    )
    websocket_ping_timeout: float = directive(
        "websocket.ping_timeout", TIME, "20s", "How long it may take to answer one."
    )
    websocket_compression: bool = directive(
        "websocket.compression", SWITCH, "yes", "Accept `permessage-deflate`."
    )
