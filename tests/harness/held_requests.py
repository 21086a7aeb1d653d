"""Many requests to the puppet app that are held open together."""

import contextlib
import uuid

from tests.harness.clients import connect
from tests.harness.waiting import wait_until


class HeldRequests:
    """Each has its own connection. Leaving the `with` block ends them all, and requires 200s."""

    def __init__(self, server, count, pool=None):
        self._folder = server.folder
        self._clients = {}
        for _ in range(count):
            name = f"gate-{uuid.uuid4().hex[:8]}"
            self._clients[name] = connect(server.addresses(pool)[0])
            self._clients[name].send("GET", f"/?hold={name}")

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        with contextlib.ExitStack() as stack:
            for name, client in self._clients.items():
                stack.enter_context(client)
                (self._folder / name).touch()
            if kind is None:
                assert all(client.receive().status == 200 for client in self._clients.values())

    def running(self):
        return [name for name in self._clients if (self._folder / f"{name}.held").exists()]

    def wait_for_running(self, count):
        wait_until(lambda: len(self.running()) >= count, f"{count} requests to be running")

    def release_one(self):
        """End a request that is running, and return its worker's pid."""
        name = self.running()[0]
        (self._folder / name).touch()
        with self._clients.pop(name) as client:
            return int(client.receive().header("x-pid"))
