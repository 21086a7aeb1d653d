"""A request that has partly arrived goes on in the worker's successor."""

import random
import zlib
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.harness.clients import CLIENTS, connect
from tests.harness.server import is_alive
from tests.harness.waiting import wait_until
from tests.integration.conformance.pairings import (
    act,
    answer,
    chunked,
    head,
    pair,
    read_until,
    start_specimen,
)

SMALL, MEDIUM, LARGE = (random.Random(size).randbytes(size) for size in (900, 90_000, 900_000))


def requests():
    """The wire, the request's bytes, its body, and where it pauses."""
    for wire, protocol in [("httptools", "http"), ("fastcgi", "fastcgi"), ("uwsgi", "uwsgi")]:
        encode = CLIENTS[protocol].encode
        for body in (SMALL, MEDIUM, LARGE):
            data = encode("POST", "/", body, act("digest"))
            yield wire, data, body, (len(data) - len(body) * 2 // 3, len(data) - 3)
        yield wire, encode("POST", "/", SMALL, act("digest")), SMALL, (1, 30)
        data = encode("POST", "/", SMALL, [*act("digest"), ("Cookie", "c" * 30_000)])
        yield wire, data, SMALL, (20_000, len(data) - 500)
    start = head("Transfer-Encoding: chunked", *act("digest"))
    for body in (SMALL, LARGE):
        data = start + chunked(body[:500], body[500:])
        for pauses in [(len(start), len(start) + 2), (len(start) + 506, len(data) - 200), (-6, -1)]:
            yield "httptools", data, body, pauses


def recycle(server, awaits_exit=True):
    (old,) = server.workers()
    process = psutil.Process(old)
    server.admin.order("/admin/recycle")
    wait_until(lambda: server.workers() - {old}, "a successor")
    if awaits_exit:
        wait_until(lambda: not is_alive(process), "the old worker to exit")


@pytest.mark.parametrize("gateway", ["wsgi", "threads", "asgi"])
def test_half_arrived_requests_survive_two_recycles(serve, cleanup, gateway):
    server = start_specimen(serve, gateway, pm__max_draining=4)
    cases = list(requests())
    clients = [cleanup.enter_context(pair(server, wire, gateway).connect()) for wire, *_ in cases]

    for step in range(3):
        for client, (_, data, _, pauses) in zip(clients, cases, strict=True):
            client.socket.sendall(data[slice(*(None, *pauses, None)[step : step + 2])])
        if step < 2:
            # An ASGI app has been called already, so its worker stays to finish.
            recycle(server, awaits_exit=gateway != "asgi")

    for number, (client, (_, _, body, _)) in enumerate(zip(clients, cases, strict=True)):
        assert answer(client.receive()) == (len(body), zlib.crc32(body)), number
    wait_until(lambda: server.status()["requests_total"] >= len(cases))
    assert (server.status()["requests_total"], server.status()["crashes_total"]) == (len(cases), 0)


def test_what_a_connection_has_been_told_or_has_said_moves_with_it(serve, cleanup):
    server = start_specimen(serve, "wsgi", listen__proxy_protocol="yes")
    header = b"PROXY TCP4 192.0.2.1 192.0.2.2 1 2\r\n"
    request = header + head("Expect: 100-continue", "Content-Length: 4", "Connection: close")
    early, late = (cleanup.enter_context(connect(server.address)) for _ in range(2))
    early.socket.sendall(request[:10])
    late.socket.sendall(request)
    read_until(late, b"100 Continue\r\n\r\n")

    recycle(server)

    early.socket.sendall(request[10:] + b"body")
    late.socket.sendall(b"body")
    late.unread = read_until(late, b"\r\n")
    assert late.unread.startswith(b"HTTP/1.1 200 ")
    for client in (early, late):
        seen = answer(client.receive())
        assert (seen["client"], seen["body"]) == ("192.0.2.1", b"body")


def test_a_request_in_memory_moves_where_there_is_no_disk(serve, folder):
    (folder / "diskless.py").write_text(
        "import tempfile\nfrom tests.apps.specimen import wsgi\ntempfile.tempdir = '/nowhere'"
    )
    server = serve("diskless:wsgi", "--workers", 1)
    with server.connect() as client:
        request = client.encode("POST", "/", MEDIUM, act("digest"))
        client.socket.sendall(request[:-10])
        assert server.request("POST", "/", LARGE, act("digest")).status == 503
        recycle(server)
        client.socket.sendall(request[-10:])
        assert answer(client.receive()) == (len(MEDIUM), zlib.crc32(MEDIUM))


def test_an_asgi_body_that_arrived_while_it_waited_reaches_the_app(serve, folder, cleanup):
    server = start_specimen(serve, "asgi", max_concurrency=1)
    bodies = (SMALL, MEDIUM, LARGE)
    holder, *clients = (cleanup.enter_context(server.connect()) for _ in range(4))
    assert {client.get().status for client in clients} == {200}
    holder.send(headers=act("respond", steps=[b"held", ("wait", "gate")]))
    read_until(holder, b"held")
    requests = [head("Transfer-Encoding: chunked", *act("digest")) + chunked(b) for b in bodies]
    for client, request in zip(clients, requests, strict=True):
        client.socket.sendall(request[:60_000])
    wait_until(lambda: server.status()["queue_depth"] == 3, "the requests to queue")

    (folder / "gate").touch()

    with ThreadPoolExecutor(3) as senders:
        for client, request in zip(clients, requests, strict=True):
            senders.submit(client.socket.sendall, request[60_000:])
    for client, body in zip(clients, bodies, strict=True):
        assert answer(client.receive()) == (len(body), zlib.crc32(body))
