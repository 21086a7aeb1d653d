"""Running out of descriptors or disk degrades the service, which then recovers."""

import contextlib
import os
import resource
import time

import psutil
import pytest

from tests.harness.clients import CutResponse
from tests.harness.waiting import wait_until
from tests.integration.conformance.pairings import act, answer, pair, start_specimen


def start(serve, gateway, **options):
    pairing = pair(start_specimen(serve, gateway, **options), "httptools", gateway)
    return pairing, psutil.Process(*pairing.server.workers())


def assert_rests(server):
    """A busy loop would take a large share of whatever CPU the machine has to spare."""
    processes = [psutil.Process(server.pid), *server.descendants()]

    def cpu():
        return sum(sum(process.cpu_times()[:2]) for process in processes)

    def is_resting():
        before = cpu()
        time.sleep(0.5)
        return cpu() - before < 0.05

    wait_until(is_resting, "the server to rest")


@contextlib.contextmanager
def lowered(process, limit, value):
    before = process.rlimit(limit)
    process.rlimit(limit, (value, before[1]))
    try:
        yield
    finally:
        process.rlimit(limit, before)


@pytest.mark.parametrize("gateway", ["wsgi", "threads", "asgi"])
def test_a_worker_with_no_descriptor_serves_those_it_has_and_the_rest_later(serve, gateway):
    pairing, worker = start(serve, gateway)
    with pairing.connect() as held:
        assert held.get().status == 200
        with lowered(worker, resource.RLIMIT_NOFILE, 3):
            late = pairing.connect()
            late.send()
            pairing.server.wait_for_log("cannot take connections: Too many open files")
            assert_rests(pairing.server)
            assert held.get().status == 200
            upload = held.request("POST", "/", bytes(1_000_000), act("digest"))
            assert upload.status == (200 if gateway == "asgi" else 503)
        with late:
            assert late.receive().status == 200
    assert pairing.sees("POST", "/", bytes(1_000_000), act("digest"))[0] == 1_000_000
    assert pairing.server.workers() == {worker.pid}


@pytest.mark.parametrize("gateway", ["wsgi", "asgi"])
def test_a_file_that_takes_the_last_descriptor_leaves_no_client_waiting(serve, gateway):
    pairing, worker = start(serve, gateway)
    pairing.server.allows_tracebacks = True
    headers = act("send_file", name=pairing.file(bytes(1_000_000)).name)
    with pairing.connect() as client:
        assert client.get().status == 200
        taken = set(map(int, os.listdir(f"/proc/{worker.pid}/fd")))
        first_free = min(set(range(len(taken) + 1)) - taken)
        with lowered(worker, resource.RLIMIT_NOFILE, first_free + 1):
            with contextlib.suppress(CutResponse):
                assert len(client.get(headers=headers).body) == 1_000_000
            assert_rests(pairing.server)
    assert len(pairing.request(headers=headers).body) == 1_000_000
    assert pairing.server.workers() == {worker.pid}


@pytest.mark.parametrize("gateway", ["wsgi", "asgi"])
def test_more_clients_than_descriptors_get_503_and_the_rest_are_served(serve, gateway):
    def limit():
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))

    pairing, worker = start(serve, gateway, popen={"preexec_fn": limit})
    with contextlib.ExitStack() as stack:
        served = []
        while (response := (client := stack.enter_context(pairing.connect())).get()).status == 200:
            served.append(client)
        assert response.status == 503 and len(served) > 50
        for _ in range(300):
            stack.enter_context(pairing.connect())
        assert_rests(pairing.server)
        assert {client.get().status for client in served} - {503} == {200}
    wait_until(lambda: pairing.request().status == 200, "the service to recover")
    assert pairing.server.workers() == {worker.pid}


def test_a_disk_that_takes_no_more_gives_503_to_large_bodies_alone(serve):
    pairing, worker = start(serve, "wsgi", request__max_spool="3M")
    body = bytes(2_000_000)
    for room in (0, 1_000_000, 1_000_000, 1_000_000):
        with lowered(worker, resource.RLIMIT_FSIZE, room):
            response = pairing.request("POST", "/", body, act("digest"))
            assert response.status == 503 and "cannot be buffered" in response.text
            assert answer(pairing.request("POST", "/", b"small"))["body"] == b"small"
    assert pairing.sees("POST", "/", body, act("digest"))[0] == len(body)
    assert pairing.server.workers() == {worker.pid}
