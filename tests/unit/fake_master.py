"""A process that serves the real admin API over made-up pools, and reports each order.

It prints one JSON line when it listens and one for each order. A line on its standard input
lets a reload of the pool `slow`, or a stop, finish.
"""

import asyncio
import json
import os
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from fpm.ipc.snapshot import (
    Histogram,
    PoolSnapshot,
    RequestSnapshot,
    Stack,
    WorkerSnapshot,
    WorkerStacks,
)
from fpm.master.admin.server import AdminServer
from fpm.master.controls import ControlError

ROOT = Path(__file__).parents[2]
HOSTILE_URI = '/[red]\x1b[2J\x9b\n\u202e<script>"&\\:smile:\udc80\uffff日本' + "x" * 200
TRACEBACK = "Traceback (most recent call last):\n  File \x1b[31mapp.py\nSyntaxError: bad\n"


def make_worker(slot, state="idle", uri="/last", **changes):
    facts = {
        "slot": slot,
        "pid": os.getpid(),
        "generation": 1,
        "state": state,
        "draining": False,
        "started_at": 1_700_000_000.5 + slot,
        "served_requests": 25,
        "inflight_requests": int(state == "busy"),
        "connections": 1,
        "restart_count": 0,
        "request": None if state == "starting" else RequestSnapshot("GET", uri, 0, 1.5),
    }
    return WorkerSnapshot(**facts | changes)


def make_pool(**changes):
    latency, queue_wait = Histogram(), Histogram()
    for seconds in [0.004] * 90 + [0.2] * 10:
        latency.observe(seconds)
    queue_wait.observe(0.03)
    facts = {
        "name": "www",
        "app": "shop.wsgi:application",
        "interface": "wsgi",
        "process_manager": "static",
        "listen": ["127.0.0.1:8000"],
        "state": "serving",
        "generation": 1,
        "started_at": 1_700_000_000.5,
        "max_children": 4,
        "concurrency": 1,
        "workers": [
            make_worker(0),
            make_worker(1, "busy", HOSTILE_URI),
            make_worker(2, "busy", "/report", draining=True),
            make_worker(2, "starting", pid=2**22 + 1),  # beyond any real pid
        ],
        "responses": {"2xx": 97, "5xx": 3},
        "latency": latency,
        "queue_wait": queue_wait,
        "queue_depth": 3,
        "queue_depth_peak": 7,
        "queue_capacity": 4096,
        "queue_waits_total": 11,
        "queue_rejected_total": 12,
        "queue_timeouts_total": 13,
        "recycles": {"max_requests": 2, "memory": 3},
        "crashes_total": 14,
        "request_timeouts_total": 15,
        "slow_requests_total": 16,
        "busy_peak": 4,
        "max_children_reached_total": 17,
    }
    return PoolSnapshot(**facts | changes)


class FakeControls:
    def __init__(self, pool):
        self.pool = pool
        self.stopping = asyncio.Event()

    def snapshot(self):
        return [self.pool]

    def is_ready(self):
        return not self.stopping.is_set()

    def reload(self, pool):
        self._take("reload", pool)
        return self._progress(pool)

    async def _progress(self, pool):
        yield "loading"
        if pool == "broken":
            raise ControlError(TRACEBACK)
        if pool == "slow":
            await asyncio.to_thread(sys.stdin.readline)
        yield "slot 0 replaced"

    def scale(self, pool, workers):
        self._take("scale", pool, workers)

    def recycle(self, pool, slot):
        self._take("recycle", pool, slot)

    def stop(self):
        self._take("stop", None)
        self.stopping.set()

    async def stacks(self):
        request = RequestSnapshot("GET", HOSTILE_URI, 0, 12.0)
        frames = ["query() /srv/[b]/db.py:7", f"view() /srv/{'deep/' * 20}views.py:42"]
        return [WorkerStacks("www", 1, 4242, [Stack("MainThread", request, frames)])]

    def _take(self, order, pool, *arguments):
        if pool == "missing":
            raise ControlError("no pool is named missing")
        print(json.dumps([order, pool, *arguments]), flush=True)


class FakeMaster:
    def __init__(self, process):
        self.process = process
        self.pid = process.pid
        self.address = self.next_order()

    def next_order(self):
        return json.loads(self.process.stdout.readline())

    def proceed(self):
        self.process.stdin.write("\n")
        self.process.stdin.flush()


@contextmanager
def fake_master(**options):
    command = [sys.executable, "-m", "tests.unit.fake_master", json.dumps(options)]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, cwd=ROOT, text=True, **pipes) as process:
        try:
            yield FakeMaster(process)
        finally:
            process.kill()
            assert process.stderr.read() == ""


async def serve(token="secret", unix_path=None, uid=None):
    controls = FakeControls(make_pool())
    if unix_path:
        public = socket.create_server(unix_path, family=socket.AF_UNIX)
        os.chmod(unix_path, 0o666)
    else:
        public = socket.create_server(("127.0.0.1", 0), backlog=1024)
    if uid is not None:
        os.setuid(uid)
    server = AdminServer(controls)
    server.start()
    server.listen_on(public, token)
    print(json.dumps(public.getsockname()), flush=True)
    await controls.stopping.wait()
    await asyncio.to_thread(sys.stdin.readline)
    server.close()


if __name__ == "__main__":
    asyncio.run(serve(**json.loads(sys.argv[1])))
