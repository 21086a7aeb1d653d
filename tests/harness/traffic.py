"""Numbered POSTs to the puppet app, to show that each is answered and runs exactly once."""

import itertools
import threading
import time
from collections import Counter

from tests.harness.clients import connect
from tests.harness.waiting import wait_until


class Traffic:
    """Runs while the `with` block does or, given `total`, until that many have been sent."""

    def __init__(
        self, address, protocol="http", connections=8, keep=True, total=None, rate=None, query=""
    ):
        self.answered = {}  # number -> Response
        self.failures = []  # (number, the status or the exception)
        self._address, self._protocol, self._keep = address, protocol, keep
        self._total, self._rate, self._query = total, rate, query
        self._numbers = itertools.count()
        self._over = threading.Event()
        self._threads = [threading.Thread(target=self._send) for _ in range(connections)]

    def __enter__(self):
        self._began = time.monotonic()
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, kind, *_):
        if kind is not None or self._total is None:
            self._over.set()
        for thread in self._threads:
            thread.join()

    def wait_for_more(self, count):
        goal = len(self.answered) + count
        wait_until(lambda: len(self.answered) >= goal or self.failures, f"{count} more answers")

    def assert_each_ran_once(self, folder):
        assert not self.failures, self.failures[:10]
        assert self.answered
        assert runs_in(folder) == Counter(self.answered.keys())

    def _send(self):
        client = None
        for number in self._numbers:
            delay = self._began + number / self._rate - time.monotonic() if self._rate else 0
            if self._over.wait(max(delay, 0)) or number >= (self._total or number + 1):
                break
            try:
                client = client or connect(self._address, self._protocol)
                response = client.request("POST", f"/count?{self._query}", b"%d" % number)
                if response.status == 200 and response.body == b"%d" % number:
                    self.answered[number] = response
                else:
                    self.failures.append((number, response.status))
                is_reusable = self._keep and client.is_reusable
            except Exception as error:
                self.failures.append((number, error))
                is_reusable = False
            if client and not is_reusable:
                client.close()
                client = None
        if client:
            client.close()


def runs_in(folder):
    """How often the app has run each number."""
    path = folder / "runs"
    return Counter(map(int, path.read_text().split())) if path.exists() else Counter()
