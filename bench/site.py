"""A running server with its app, in a temporary folder of its own."""

import http.client
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from bench import nginx
from bench.apps.work import LEDGER
from bench.processes import SERVER_CORE, BenchError, family_cpu, pinned, running, wait_until
from bench.servers import COMMANDS, FPM, Place, Setup

ROOT = Path(__file__).parent.parent
SOCKET = "app.sock"
IMPORTS = {
    "flask": "bench.apps.flask_site import app",
    "fastapi": "bench.apps.fastapi_site import app",
    "django": "bench.apps.django_site import app",
    "stock-django": "stock.wsgi import application",
    "work": "bench.apps.work import work_{interface}",
}


class Entry(NamedTuple):
    """One run of a numbered request, as the app noted it."""

    id: str
    pid: int
    began: float
    code_loaded: float


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def write_app(setup: Setup, folder: Path) -> None:
    source = IMPORTS.get(setup.app, "bench.apps.bare import {app}_{interface}")
    source = source.format(app=setup.app, interface=setup.interface)
    (folder / "app.py").write_text(f"{setup.prelude}\nfrom {source} as application\n")


def environment(setup: Setup, folder: Path) -> dict[str, str]:
    return os.environ | {
        "PYTHONPATH": str(ROOT),
        "PWD": str(folder),
        "TMPDIR": str(folder),
        "BENCH_SIZE": str(setup.size),
    }


@dataclass
class Site:
    setup: Setup
    folder: Path
    port: int
    process: psutil.Popen
    started: float

    def connect(self) -> http.client.HTTPConnection:
        return http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)

    def answers(self) -> bool:
        if self.process.poll() is not None:
            raise BenchError(f"the server exited with status {self.process.returncode}")
        try:
            with closing(self.connect()) as connection:
                connection.request("GET", "/ready")
                response = connection.getresponse()
                response.read()
                return response.status != 502
        except ConnectionError:
            return False

    def cpu(self) -> float:
        return family_cpu(self.process)

    def settle(self) -> None:
        """Waits until the server is all but idle: every worker has started, no work is left."""

        def quiet() -> bool:
            before = self.cpu()
            time.sleep(0.1)
            return self.cpu() - before < 0.01

        wait_until(quiet, "the server to go idle", 60)

    def fpm(self, *arguments: str) -> str:
        """Runs a control command against this server."""
        return self.run([*FPM, *arguments, "--pid", str(self.process.pid)])

    def run(self, command: list[str]) -> str:
        env = environment(self.setup, self.folder)
        done = subprocess.run(
            command, cwd=self.folder, env=env, capture_output=True, text=True, timeout=120
        )
        if done.returncode:
            raise BenchError(f"`{' '.join(command)}` failed: {done.stderr[-600:]}")
        return done.stdout

    def pool(self) -> dict[str, Any]:
        pool: dict[str, Any] = json.loads(self.fpm("status", "--json"))["pools"][0]
        return pool

    def recent_logs(self) -> str:
        logs = [self.folder / "server.log", *self.folder.glob("nginx-*/nginx.log")]
        return "".join(log.read_text(errors="replace")[-1500:] for log in logs)

    def break_app(self) -> None:
        (self.folder / "app.py").write_text("this is not Python\n")

    def ledger(self) -> list[Entry]:
        lines = (line.split() for line in (self.folder / LEDGER).read_text().splitlines())
        return [Entry(id, int(pid), float(at), float(loaded)) for id, pid, at, loaded in lines]


@contextmanager
def serve(setup: Setup) -> Iterator[Site]:
    """Yields once the server answers. An error carries the end of the server's log."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="fpm-bench-")))
        place = Place(folder, free_port(), folder / SOCKET if setup.nginx else None)
        write_app(setup, folder)
        if "django" in setup.app:
            project = [sys.executable, "-m", "django", "startproject", "stock", str(folder)]
            subprocess.run(project, check=True)
        if place.socket and setup.nginx:
            stack.enter_context(nginx.in_front(place.socket, place.port, setup.nginx, setup.kept))
        command = [*COMMANDS[setup.server](setup, place), *setup.flags]
        log = folder / "server.log"
        started = time.monotonic()
        process = stack.enter_context(
            running(pinned(command, SERVER_CORE), log, environment(setup, folder))
        )
        site = Site(setup, folder, place.port, process, started)
        try:
            wait_until(site.answers, "the first answer", 90)
            yield site
        except Exception as error:
            error.add_note(log.read_text(errors="replace")[-1500:])
            raise
