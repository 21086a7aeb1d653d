"""How each server is started, at its best documented settings."""

import importlib.util
import shutil
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

Interface = Literal["wsgi", "asgi"]
Protocol = Literal["http", "fastcgi", "uwsgi"]

APP = "app:application"
BIN = Path(sys.executable).parent
FPM = [sys.executable, "-m", "fpm"]
BACKLOG = "2048"


@dataclass(frozen=True)
class Setup:
    """One server with one app: a row in a case's results."""

    server: str = "fpm"
    interface: Interface = "wsgi"
    app: str = "fixed"
    size: int = 100
    """Bytes in the app's response."""
    prelude: str = ""
    """Python that runs when the app is imported."""
    nginx: Protocol | None = None
    """What nginx speaks to the server, over a unix socket. Without it, clients come directly."""
    kept: bool = True
    """Whether connections to the server are reused."""
    workers: int | None = 1
    threads: int = 1
    max_requests: int = 0
    access_log: bool = False
    idle: int = 0
    """Connections that stay open beside the load."""
    pools: int = 1
    directives: Mapping[str, object] = field(default_factory=dict)
    """For `fpm serve -o`."""
    flags: tuple[str, ...] = ()
    """Added to the command line."""


@dataclass(frozen=True)
class Place:
    """Where a server lives and listens."""

    folder: Path
    port: int
    socket: Path | None

    @property
    def address(self) -> str:
        return str(self.socket or f"127.0.0.1:{self.port}")

    @property
    def host_flags(self) -> list[str]:
        return ["--uds", str(self.socket)] if self.socket else ["--port", str(self.port)]


def when(condition: object, *flags: object) -> list[str]:
    return [str(flag) for flag in flags] if condition else []


def fpm_pools(setup: Setup, place: Place) -> list[str]:
    # The last pool takes the traffic, so that its first answer comes once all have begun to start.
    addresses = [*(f"{place.folder}/{n}.sock" for n in range(1, setup.pools)), place.address]
    (place.folder / "pools.conf").write_text(
        "".join(
            f"[pool{n}]\napp = {APP}\nlisten = {address}\n"
            f"pm = static\npm.max_children = {setup.workers}\n"
            for n, address in enumerate(addresses)
        )
    )
    return [*FPM, "serve", "--config", "pools.conf", "-R"]


def fpm(setup: Setup, place: Place) -> list[str]:
    if setup.pools > 1:
        return fpm_pools(setup, place)
    # Defaults throughout. Only the uwsgi protocol has to be named.
    scheme = "uwsgi://" if setup.nginx == "uwsgi" else ""
    return [
        *(*FPM, "serve", APP, "--listen", scheme + place.address),
        *when(setup.workers, "--workers", setup.workers),
        *when(setup.threads > 1, "--threads", setup.threads),
        *when(setup.max_requests, "--max-requests", setup.max_requests),
        *when(setup.access_log, "--access-log", "access.log", "-o", "access.format=combined"),
        *(flag for key, value in setup.directives.items() for flag in ("-o", f"{key}={value}")),
    ]


def gunicorn(worker: str) -> Callable[[Setup, Place], list[str]]:
    def command(setup: Setup, place: Place) -> list[str]:
        # It picks the C parser of gunicorn[fast], and uvloop, by itself. Its FAQ advises a
        # heartbeat file in memory. The control socket would be left in the home folder.
        return [
            *(str(BIN / "gunicorn"), APP, "--worker-class", worker),
            *("--bind", f"unix:{place.socket}" if place.socket else place.address),
            *("--workers", str(setup.workers), "--threads", str(setup.threads)),
            *("--worker-tmp-dir", "/dev/shm", "--no-control-socket"),
            *("--keep-alive", "75", "--worker-connections", "4096"),
            *("--max-requests", str(setup.max_requests)),
            *when(setup.access_log, "--access-logfile", "access.log"),
        ]

    return command


def uvicorn(setup: Setup, place: Place) -> list[str]:
    # zttp is a little cheaper than httptools. The header options each save work per request.
    return [
        *(str(BIN / "uvicorn"), APP, *place.host_flags, "--workers", str(setup.workers)),
        *("--loop", "uvloop", "--http", "zttp", "--ws", "websockets-sansio"),
        *("--no-proxy-headers", "--no-server-header", "--timeout-keep-alive", "75"),
        *when(not setup.access_log, "--no-access-log"),
        *when(setup.max_requests, "--limit-max-requests", setup.max_requests),
    ]


def granian(setup: Setup, place: Place) -> list[str]:
    # Its runtime modes and rloop measure the same as the defaults and uvloop.
    return [
        *(str(BIN / "granian"), APP, *place.host_flags, "--workers", str(setup.workers)),
        *("--interface", setup.interface, "--http", "1", "--backlog", BACKLOG),
        *when(setup.interface == "wsgi", "--blocking-threads", setup.threads),
        *when(setup.interface == "asgi", "--loop", "uvloop"),
        *when(setup.app != "echo", "--no-ws"),
        *when(setup.access_log, "--access-log"),
    ]


def uwsgi(setup: Setup, place: Place) -> list[str]:
    # --http-socket closes each connection and has to be told to say so. --http11-socket keeps
    # them, but costs more and starves all clients but one. --http adds a proxy process.
    direct = ["--http-socket", place.address, "--add-header", "Connection: close"]
    return [
        *(str(BIN / "uwsgi"), "--module", APP, "--virtualenv", sys.prefix, "--need-app"),
        *(["--socket", place.address] if setup.nginx else direct),
        *("--master", "--processes", str(setup.workers), "--single-interpreter"),
        *("--listen", BACKLOG, "--buffer-size", "8192"),
        *when(setup.threads > 1, "--threads", setup.threads),
        *when(setup.max_requests, "--max-requests", setup.max_requests),
        *when(setup.max_requests, "--min-worker-lifetime", 0),
        *when(not setup.access_log, "--disable-logging"),
    ]


def php_fpm_program() -> str | None:
    """Debian puts the version in the name."""
    return next(map(str, Path("/usr/sbin").glob("php-fpm*")), None) or shutil.which("php-fpm")


def php_fpm(setup: Setup, place: Place) -> list[str]:
    # OPcache with no stat() per request, and none of the other extensions, each of which
    # would run its own hooks on every request.
    config = place.folder / "php-fpm.conf"
    config.write_text(
        f"[global]\nerror_log = {place.folder}/server.log\n"
        f"[www]\nlisten = {place.address}\npm = static\npm.max_children = {setup.workers}\n"
    )
    return [
        *(str(php_fpm_program()), "--nodaemonize", "--allow-to-run-as-root", "-y", str(config)),
        *("-n", "-d", "zend_extension=opcache", "-d", "opcache.validate_timestamps=0"),
        *("-d", "opcache.file_update_protection=0", "-d", "expose_php=0"),
    ]


def library(module: str) -> Callable[[Setup, Place], list[str]]:
    """A server that is one call, in one process, over TCP."""

    def command(setup: Setup, place: Place) -> list[str]:
        call = f"{module}.run(app.application, '127.0.0.1', {place.port})"
        return [sys.executable, "-c", f"import app, {module}; {call}"]

    return command


COMMANDS: dict[str, Callable[[Setup, Place], list[str]]] = {
    "fpm": fpm,
    "gunicorn": gunicorn("sync"),
    "gunicorn-gthread": gunicorn("gthread"),
    "gunicorn-gevent": gunicorn("gevent"),
    "gunicorn-asgi": gunicorn("asgi"),
    "uvicorn": uvicorn,
    "granian": granian,
    "granian-1-thread": granian,
    "uwsgi": uwsgi,
    "php-fpm": php_fpm,
    "bjoern": library("bjoern"),
    "fastpysgi": library("fastpysgi"),
}

MARKS = ("bjoern", "fastpysgi")
"""Servers written in C. They show what can be reached, and no target depends on them."""


def is_missing_mark(server: str) -> bool:
    return server in MARKS and importlib.util.find_spec(server) is None
