"""The real `fpm serve`, started for one test."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import uuid
from pathlib import Path

import psutil

from fpm.cli.client import Client as AdminClient
from tests.harness.clients import connect
from tests.harness.waiting import PATIENCE, wait_until

ROOT = Path(__file__).parents[2]
FPM = (sys.executable, "-m", "fpm")

_LISTENING = re.compile(r"\[pool (\S+)\] listening for (?!the status page).*? on (\S+)")


class Server:
    """`folder` is its working folder, and is in the app's environment as TEST_FOLDER.

    `listen` is "tcp", "unix", an address, or None to leave it to the arguments. Keywords are
    directives, with `__` for a dot: `pm__max_children=2`. A list repeats the directive.
    """

    def __init__(
        self, folder, *arguments, listen="tcp", environ=None, command=FPM, popen=None, **directives
    ):
        self.folder = folder
        self.allows_tracebacks = False
        self._mark = uuid.uuid4().hex[:8]
        self._log = folder / f"fpm-{self._mark}.log"
        self._events = folder / f"events-{self._mark}.log"
        address = {"tcp": "127.0.0.1:0", "unix": str(folder / f"{self._mark}.sock")}
        options = ["--listen", address.get(listen, listen)] if listen else []
        for name, values in {"event_log": self._events, **directives}.items():
            for value in values if isinstance(values, list) else [values]:
                key = name.replace("__", ".") + ("[]" if isinstance(values, list) else "")
                options += ["-o", f"{key}={value}"]
        defaults = {"PYTHONPATH": str(ROOT), "TEST_FOLDER": str(folder), "PWD": str(folder)}
        self._descendants = set()
        with self._log.open("ab") as log:
            self.process = subprocess.Popen(
                [*command, "serve", *options, *map(str, arguments)],
                env=os.environ | defaults | (environ or {}),
                stdin=subprocess.DEVNULL,
                **{"cwd": folder, "stdout": log, "stderr": log, **(popen or {})},
            )
        self.pid = self.process.pid

    @property
    def log(self):
        return self._log.read_text(errors="replace")

    def wait_for_log(self, pattern, count=1):
        def found():
            has_exited = self.process.poll() is not None
            matches = list(re.finditer(pattern, self.log))
            assert len(matches) >= count or not has_exited, f"fpm exited before {pattern!r}"
            return matches[count - 1] if len(matches) >= count else None

        return wait_until(found, f"{pattern!r} in the log")

    def wait_until_ready(self):
        self.wait_for_log("ready to handle connections")
        return self

    def events(self, type=None):
        lines = self._events.read_text().split("\n")[:-1]
        return [event for event in map(json.loads, lines) if type in (None, event["type"])]

    def wait_for_events(self, type, count=1):
        wait_until(lambda: len(self.events(type)) >= count, f"{count} {type!r} event(s)")
        return self.events(type)

    def addresses(self, pool=None):
        """As fpm and nginx write them: "127.0.0.1:8000" or "unix:/path"."""
        return [found[2] for found in _LISTENING.finditer(self.log) if pool in (None, found[1])]

    @property
    def address(self):
        return self.addresses()[0]

    def connect(self, protocol="http"):
        return connect(self.address, protocol)

    def request(self, *arguments, protocol="http", **options):
        with self.connect(protocol) as client:
            return client.request(*arguments, **options)

    def get(self, target="/", **options):
        return self.request("GET", target, **options)

    def status(self, pool=None):
        """One pool of `fpm status --json`, without the cost of starting the command."""
        pools = self.admin.get("/admin/status")["pools"]
        return next(each for each in pools if pool in (None, each["name"]))

    @property
    def admin(self):
        return AdminClient(self.pid)

    def workers(self, pool=None):
        """The pids of those that are ready and not draining."""
        workers = self.status(pool)["workers"]
        return {w["pid"] for w in workers if w["state"] != "starting" and not w["draining"]}

    def command(self, *words):
        """Run a control command, such as `reload`, against this master."""
        return run_fpm(*words, "--pid", self.pid)

    def descendants(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            found = psutil.Process(self.pid).children(recursive=True)
            self._descendants.update(found)
            return found
        return []

    def signal(self, number):
        self.descendants()
        self.process.send_signal(number)

    def wait(self):
        return self.process.wait(PATIENCE + 10)

    def stop(self):
        self.signal(signal.SIGTERM)
        return self.wait()

    def finish(self):
        """Stop it, and fail if it leaves a process or a socket, or has logged a traceback."""
        try:
            if self.process.poll() is None:
                assert self.stop() == 0
            wait_until(lambda: not any(map(is_alive, self._descendants)), "its processes to end")
        finally:
            self.descendants()
            self.process.kill()
            self.process.wait()
            for process in filter(is_alive, self._descendants):
                process.kill()
            print(self.log[-20000:])
        if self.process.returncode >= 0:
            assert not (self.folder / f"{self._mark}.sock").exists()
        assert not re.search("a fault in the master|the (worker|watchdog) failed", self.log)
        assert self.allows_tracebacks or "Traceback" not in self.log


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def run_fpm(*words, **options):
    command = [*FPM, *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True, timeout=2 * PATIENCE, **options)
