"""Closed-loop load: as many requests as the server will take."""

import functools
import http.client
import json
import math
import signal
import socket
import subprocess
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import NamedTuple

from bench import browser
from bench.processes import BenchError
from bench.site import Site

SCRIPT = Path(__file__).with_suffix(".lua")


@dataclass(frozen=True)
class Load:
    connections: int = 32
    headers: int = 10
    body: int = 0
    path: str = ""
    query: str = ""
    kept: bool = True
    orders: int = 1

    def request(self) -> bytes:
        shape = asdict(self)
        del shape["connections"]
        return browser.request(**shape)


class Tally(NamedTuple):
    requests: int
    seconds: float
    p99: float
    errors: int


@functools.lru_cache(maxsize=1)
def script_input(load: Load) -> bytes:
    """More different requests than a server could sensibly cache, the same for each server."""
    count = min(20_000, 20_000_000 // len(load.request()) + 1)
    return b"".join(b"%d\n%b" % (len(r), r) for r in (load.request() for _ in range(count)))


def verify(site: Site, load: Load, expected: bytes) -> None:
    """Fails unless the load's request gets 200 with the expected body."""
    with socket.create_connection(("127.0.0.1", site.port), timeout=30) as connection:
        connection.sendall(load.request())
        with http.client.HTTPResponse(connection) as response:
            response.begin()
            body = response.read()
    if (response.status, body) != (200, expected):
        raise BenchError(f"wrong answer: {response.status}, {len(body)} bytes, {body[:80]!r}")


def run(site: Site, load: Load, seconds: float) -> Tally:
    requests = site.folder / "requests"
    requests.write_bytes(script_input(load))
    command = [
        *("wrk", "--threads", "1", "--connections", str(load.connections), "--timeout", "10"),
        *("--duration", str(math.ceil(seconds) + 1), "--script", str(SCRIPT)),
        *(f"http://127.0.0.1:{site.port}", "--", str(requests)),
    ]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdout=pipe, stderr=pipe, text=True) as wrk:
        assert wrk.stderr
        try:
            if (line := wrk.stderr.readline()) != "loaded\n":
                raise BenchError(f"wrk: {line}")
            time.sleep(seconds)
        finally:
            # wrk counts in whole seconds, but it also reports when interrupted.
            wrk.send_signal(signal.SIGINT)
        output, _ = wrk.communicate()
    tally = Tally(**json.loads(output.splitlines()[-1]))
    if not tally.requests:
        raise BenchError("no request was answered")
    return tally
