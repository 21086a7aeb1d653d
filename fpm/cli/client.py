"""The commands' end of the admin API."""

import json
import os
import select
from collections.abc import Iterator
from typing import Any

import click
import h11

from fpm.system.control_socket import NoMasterError, find_master
from fpm.system.linux import open_process
from fpm.system.logfiles import printable

ANSWER_TIMEOUT = 30.0


class CommandError(click.ClickException):
    """Its text may quote the app or a request, so only line breaks stay as they are."""

    def __init__(self, message: str) -> None:
        super().__init__("\n".join(map(printable, message.rstrip().split("\n"))))


class Client:
    def __init__(self, pid: int | None) -> None:
        try:
            self._master = find_master(pid)
        except NoMasterError as error:
            raise CommandError(str(error)) from None
        self.pid = self._master.pid
        if pid is None and self._master.uid != os.geteuid():
            click.echo(f"Using the master of {self._master.user}, pid {self.pid}.", err=True)

    def get(self, path: str) -> dict[str, Any]:
        [document] = self._ask("GET", path, b"", ANSWER_TIMEOUT)
        return document

    def order(self, path: str, **arguments: object) -> None:
        list(self._ask("POST", path, json.dumps(arguments).encode(), ANSWER_TIMEOUT))

    def reload(self, pool: str | None) -> Iterator[str]:
        """Yield progress for as long as it takes: the master owns the deadlines."""
        body = json.dumps({"pool": pool, "stream": True}).encode()
        for event in self._ask("POST", "/admin/reload", body, None):
            if "progress" in event:
                yield event["progress"]

    def stop(self) -> None:
        """Return once the master has exited."""
        try:
            exited = open_process(self.pid)
        except OSError as error:
            raise CommandError(f"cannot watch the master, pid {self.pid}: {error}") from None
        try:
            self.order("/admin/stop")
            select.select([exited], [], [])
        finally:
            os.close(exited)

    def _ask(
        self, method: str, path: str, body: bytes, timeout: float | None
    ) -> Iterator[dict[str, Any]]:
        """Yield each line of the answer as it arrives. Raise at one that reports an error."""
        unfinished = b""
        try:
            for piece in self._exchange(method, path, body, timeout):
                *lines, unfinished = (unfinished + piece).split(b"\n")
                for document in map(json.loads, lines):
                    if "error" in document:
                        raise CommandError(document["error"])
                    yield document
        except TimeoutError:
            raise CommandError(f"the master, pid {self.pid}, does not answer") from None
        except (OSError, h11.RemoteProtocolError):
            raise CommandError(f"lost the connection to the master, pid {self.pid}") from None

    def _exchange(
        self, method: str, path: str, body: bytes, timeout: float | None
    ) -> Iterator[bytes]:
        http = h11.Connection(h11.CLIENT)
        headers = [("Host", "fpm"), ("Content-Length", str(len(body)))]
        request = h11.Request(method=method, target=path, headers=headers)
        with self._master.connect() as sock:
            sock.settimeout(timeout)
            sock.sendall(http.send(request) + http.send(h11.Data(body)))
            while not isinstance(event := http.next_event(), h11.EndOfMessage):
                if event is h11.NEED_DATA:
                    http.receive_data(sock.recv(1 << 16))
                elif isinstance(event, h11.Data):
                    yield event.data
