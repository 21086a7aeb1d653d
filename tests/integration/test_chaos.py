"""Seeded sequences of all that can happen to a pool, under numbered POSTs through nginx.

FPM_CHAOS_STEPS and FPM_CHAOS_SEEDS (such as "1 2 3") make a longer run.
"""

import contextlib
import os
import random
import signal

import psutil
import pytest

from tests.harness.scripts import (
    SYNTAX_ERROR,
    reload,
    version_of,
    wait_until_gone,
    wait_until_settled,
    write_app,
)
from tests.harness.traffic import Traffic, runs_in
from tests.harness.waiting import wait_until

STEPS = int(os.environ.get("FPM_CHAOS_STEPS", 14))
SEEDS = os.environ.get("FPM_CHAOS_SEEDS", "1").split()
WORKERS = 3
CONNECTIONS = 8


class Chaos:
    """Most moves do not wait for their effect, so they overlap."""

    def __init__(self, server, traffic, chance):
        self.server, self.traffic, self.chance = server, traffic, chance
        self.at_risk = set()  # the requests that were under way when a worker was killed
        self.kills = 0

    def play(self, with_kills):
        moves = [self.good_reload, self.broken_reload, self.recycle, self.grow, self.shrink]
        moves += [self.kill_worker] * 2 if with_kills else []
        deck = moves * (STEPS // len(moves) + 1)
        self.chance.shuffle(deck)
        for move in deck:
            move()
            self.carry_on(self.chance.choice([1, 30, 120]))

    def carry_on(self, requests):
        goal = len(self.traffic.answered) + requests
        wait_until(lambda: len(self.traffic.answered) >= goal, f"{requests} more answers")

    def good_reload(self):
        write_app(self.server.folder, version=str(self.chance.randrange(1000)))
        self.server.signal(self.chance.choice([signal.SIGHUP, signal.SIGUSR2]))

    def broken_reload(self):
        faults = [SYNTAX_ERROR, "os._exit(1)", "def get_ready(): os._exit(1)"]
        write_app(self.server.folder, self.chance.choice(faults), version="broken")
        self.server.signal(signal.SIGHUP)

    def recycle(self):
        self.server.admin.order("/admin/recycle")

    def grow(self):
        self.server.signal(signal.SIGTTIN)

    def shrink(self):
        self.server.signal(signal.SIGTTOU)

    def kill_worker(self):
        traffic = self.traffic
        victim = self.chance.choice(sorted(wait_until(self.server.workers, "a worker")))
        answered = set(traffic.answered.copy())
        with contextlib.suppress(ProcessLookupError):  # it has just been recycled
            os.kill(victim, signal.SIGKILL)
        wait_until_gone(self.server, [victim])
        begun = len(traffic.answered) + len(traffic.failures) + CONNECTIONS
        self.at_risk |= set(range(begun)) - answered
        self.kills += 1


def holdings(server):
    """How many descriptors the master and each process below it have."""
    try:
        family = [psutil.Process(server.pid), *server.descendants()]
        return sorted(process.num_fds() for process in family)
    except psutil.NoSuchProcess:
        return None


@pytest.mark.timeout(120 + 3 * STEPS)
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    "gateway, protocol, with_kills",
    [
        ("wsgi", "fastcgi", False),
        ("asgi", "http", False),
        ("wsgi", "http", True),
        ("asgi", "fastcgi", True),
    ],
)
def test_chaos_loses_nothing_and_leaks_nothing(
    serve, nginx, folder, gateway, protocol, with_kills, seed
):
    chance = random.Random(f"{seed} {gateway} {protocol}")
    write_app(folder)
    server = serve(
        *(f"app:{gateway}", "-w", WORKERS, "--max-requests", 100),
        listen=chance.choice(["tcp", "unix"]),
        listen__protocol=protocol,
        warmup=["/ready"],
        pm__restart_backoff="20ms",
        pm__restart_backoff_max="200ms",
    )
    at_start = holdings(server)
    proxy = nginx(server.address, protocol)

    with Traffic(proxy.address, connections=CONNECTIONS, rate=400, query="sleep=0.002") as traffic:
        chaos = Chaos(server, traffic, chance)
        chaos.play(with_kills)
        write_app(folder, version="last")
        assert reload(server) is None

    if with_kills:
        failed, runs = {number for number, _ in traffic.failures}, runs_in(folder)
        assert failed <= chaos.at_risk
        assert {status for _, status in traffic.failures} <= {502}
        assert traffic.answered.keys() <= runs.keys() <= traffic.answered.keys() | failed
        assert set(runs.values()) == {1}
    else:
        traffic.assert_each_ran_once(folder)
    assert "broken" not in {each.header("x-version") for each in traffic.answered.values()}
    assert server.status()["crashes_total"] <= chaos.kills

    server.admin.order("/admin/scale", workers=WORKERS)
    wait_until_settled(server)
    assert version_of(proxy) == "last"
    proxy.finish()
    wait_until(lambda: holdings(server) == at_start, f"descriptors to return to {at_start}")
