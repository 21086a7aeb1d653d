"""A real PostgreSQL server for one test, on a unix socket of its own."""

import os
import pwd
import shutil
import signal
import subprocess
import uuid
from pathlib import Path

import psycopg

from tests.harness.waiting import PATIENCE, wait_until

_PLACES = [os.environ["PATH"], *map(str, sorted(Path("/usr/lib/postgresql").glob("*/bin")))]
INITDB = shutil.which("initdb", path=":".join(_PLACES))


class Postgres:
    """`dsn` connects as a superuser. Keywords are server settings: `max_connections=20`."""

    def __init__(self, folder, max_connections=20, **settings):
        self.folder = folder / f"postgres-{uuid.uuid4().hex[:8]}"
        self.folder.mkdir()
        self.dsn = f"host={self.folder} user=postgres dbname=postgres"
        options = {"cwd": self.folder, "stdin": subprocess.DEVNULL}
        if os.geteuid() == 0:  # which PostgreSQL refuses to run as
            nobody = pwd.getpwnam("nobody")
            os.chown(self.folder, nobody.pw_uid, nobody.pw_gid)
            options |= {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
        settings = {
            "max_connections": max_connections,
            "listen_addresses": "",
            "unix_socket_directories": self.folder,
            "shared_buffers": "8MB",
            "fsync": "off",
            **settings,
        }
        with (self.folder / "log").open("ab") as log:
            options |= {"stdout": log, "stderr": log}
            made = subprocess.run(
                [INITDB, "-D", "data", "-U", "postgres", "-A", "trust", "--no-sync", "--no-locale"],
                **options,
            )
            assert made.returncode == 0, self.log
            self.process = subprocess.Popen(
                [Path(INITDB).with_name("postgres"), "-D", "data"]
                + [f"--{name}={value}" for name, value in settings.items()],
                **options,
            )
        try:
            wait_until(self._is_ready, "PostgreSQL to start")
        except BaseException:
            self.finish()
            raise

    @property
    def log(self):
        return (self.folder / "log").read_text(errors="replace")

    def query(self, statement):
        with psycopg.connect(self.dsn) as connection:
            return connection.execute(statement).fetchall()

    def finish(self):
        self.process.send_signal(signal.SIGINT)  # does not wait for clients to leave
        self.process.wait(PATIENCE)
        print(self.log[-3000:])

    def _is_ready(self):
        assert self.process.poll() is None, self.log
        return "ready to accept connections" in self.log
