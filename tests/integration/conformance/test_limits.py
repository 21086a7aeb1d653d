"""Each limit refuses what is past it, without waiting for the rest, and serves what is not."""

import contextlib
import select
import socket

import pytest

from tests.harness.clients import CLIENTS, CutResponse, fastcgi_record
from tests.harness.waiting import PATIENCE, wait_until
from tests.integration.conformance.pairings import (
    HTTP,
    act,
    answer,
    chunked,
    head,
    notes_in,
    over,
    read_to_end,
    read_until,
)

CHUNKED = "Transfer-Encoding: chunked"
MEBIBYTE = 1 << 20
ONE_PARSER = ("httptools", "fastcgi", "uwsgi")


def refusal(pairing, data):
    """The status and the setting that it names. The connection must end after it."""
    with pairing.connect() as client:
        client.socket.sendall(data)
        response = client.receive()
        read_to_end(client)
    return response.status, response.text.split()[-1]


def encode(pairing, *arguments, **options):
    return CLIENTS[pairing.protocol].encode(*arguments, **options)


@pytest.fixture
def tight(fleet, pairing):
    return fleet.twin(
        pairing, request__max_head="8K", request__max_body="2M", request__max_spool="3M"
    )


@pytest.fixture
def hasty(fleet, pairing):
    """Each timeout is on a server of its own, so that none can stand in for another."""
    return lambda name: fleet.twin(pairing, **{name: "1s" if "read" in name else "300ms"})


def test_the_default_head_limit_is_above_what_browsers_send(pairing):
    headers = {"Cookie": "c" * 32_000} | {f"X-{number}": "v" for number in range(200)}
    assert len(pairing.sees("GET", "/?" + "q" * 8000, headers=headers)["headers"]) == 202


def test_too_many_headers_get_431(pairing):
    request = encode(pairing, headers={f"X-{number}": "v" for number in range(400)})
    assert refusal(pairing, request) == (431, "request.max_headers")


def test_a_body_past_the_default_limit_gets_413_before_it_is_sent(pairing):
    request = encode(pairing, "PUT", headers={"Content-Length": (1 << 30) + 1})
    assert refusal(pairing, request) == (413, "request.max_body")


@over(ONE_PARSER)
def test_a_large_head_gets_431_before_it_ends(pairing, tight):
    assert tight.request(headers={"X": "x" * 7000}).status == 200
    request = encode(tight, headers={"X": "x" * 9000})
    for data in (request, request[:8600]):
        assert refusal(tight, data) == (431, "request.max_head")


@over(HTTP)
def test_the_head_limit_is_exact(pairing):
    filler = 65_536 - len(head("X: "))
    assert pairing.send_raw(head("X: " + "x" * filler)).status == 200
    assert refusal(pairing, head("X: x" + "x" * filler)) == (431, "request.max_head")
    assert refusal(pairing, b"GET /" + b"x" * 70_000) == (431, "request.max_head")


@over(["fastcgi"])
def test_a_head_in_countless_records_gets_431(pairing):
    data = encode(pairing)[:16] + fastcgi_record(4, b"\0") * 3000
    assert refusal(pairing, data) == (431, "request.max_head")


@over(ONE_PARSER)
def test_the_body_limit_is_exact_and_its_refusal_outlives_the_upload(pairing, tight):
    assert tight.sees("POST", "/", bytes(2 * MEBIBYTE), act("digest"))[0] == 2 * MEBIBYTE
    request = encode(tight, "POST", "/", bytes(2 * MEBIBYTE + 1), act("digest"))
    assert refusal(tight, request) == (413, "request.max_body")


@over(ONE_PARSER, ["wsgi", "asgi"])
def test_a_refusal_reaches_the_client_through_nginx(fleet, pairing, tight):
    response = fleet.behind_nginx(tight).request("POST", "/", bytes(10 * MEBIBYTE), act("digest"))
    assert response.status == 413 and "request.max_body" in response.text


@over(["httptools", "fastcgi"])
def test_a_body_of_unknown_length_gets_413_as_it_passes_the_limit(pairing, tight):
    if tight.protocol == "http":
        request = head(CHUNKED, *act("digest")) + chunked(*[bytes(MEBIBYTE // 4)] * 9)
    else:
        unknown = {"CONTENT_LENGTH": ""}
        request = encode(tight, "POST", "/", bytes(3 * MEBIBYTE), act("digest"), variables=unknown)
    with tight.logging_no_failure():
        assert refusal(tight, request[:-100]) == (413, "request.max_body")


@over(HTTP)
def test_endless_chunk_extensions_and_trailers_get_400(pairing):
    for body in (
        b"1;" + b"x" * 5000,
        (b"1;" + b"x" * 1000 + b"\r\na\r\n") * 70,
        b"0\r\nX: " + b"x" * 5000,
        b"0\r\n" + b"X: x\r\n" * 12_000,
        b"1\r\nabc",
    ):
        assert refusal(pairing, head(CHUNKED) + body)[0] == 400


@over(ONE_PARSER, ["wsgi", "threads"])
def test_a_full_spool_gives_503_until_there_is_room(pairing, tight):
    request = encode(tight, "POST", "/", bytes(2 * MEBIBYTE), act("digest"))

    def outcomes():
        """Of two bodies that together are too much, at least one is refused before its end."""
        with tight.connect() as first, tight.connect() as second:
            for client in (first, second):
                client.socket.sendall(request[:-100])
            ready = select.select([first.socket, second.socket], [], [], PATIENCE)[0]
            response = (first if first.socket in ready else second).receive()
            assert tight.request("POST", "/", b"small").status == 200
            return response.status, response.header("retry-after"), response.text.split()[-1]

    for _ in range(2):
        assert outcomes() == (503, "1", "request.max_spool")
        wait_until(lambda: tight.send_raw(request).status == 200, "the room to be given back")


def push_until_blocked(client, data, most):
    """Send copies of the data until the server takes no more. Returns how many bytes it took."""
    client.socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 65536)
    sent = 0
    while sent < most and select.select([], [client.socket], [], 0.3)[1]:
        sent += client.socket.send(data[sent % len(data) :])
    return sent


@over(["httptools", "fastcgi"])
def test_a_client_that_pipelines_and_never_reads_is_held_back(pairing):
    request = encode(
        pairing, headers=[*act("respond", steps=[("fill", 1, 500_000)]), ("X", "x" * 9000)]
    )
    with pairing.connect() as client:
        assert push_until_blocked(client, request, 64 * MEBIBYTE) < 64 * MEBIBYTE
        assert pairing.request().status == 200
        for _ in range(20):
            assert len(client.receive().body) == 500_000


@over(ONE_PARSER, ["asgi"])
def test_a_body_that_the_app_is_not_reading_is_held_back(pairing):
    gate = pairing.file()
    request = encode(pairing, "POST", "/", bytes(48 * MEBIBYTE), act("digest", wait=gate.name))
    with pairing.connect() as client:
        sent = push_until_blocked(client, memoryview(request), len(request))
        gate.touch()
        assert sent < len(request)
        client.socket.sendall(memoryview(request)[sent:])
        assert answer(client.receive())[0] == 48 * MEBIBYTE


@over(ONE_PARSER, ["wsgi", "asgi"])
def test_a_request_that_stalls_gets_408(pairing, hasty, cleanup):
    server = hasty("request__read_timeout")
    request = encode(server, "POST", "/", bytes(1000))
    silent, *stalled = (cleanup.enter_context(server.connect()) for _ in range(3))
    for client, cut in zip(stalled, (20, -500), strict=True):
        client.socket.sendall(request[:cut])

    assert [client.receive().status for client in stalled] == [408, 408]
    assert read_to_end(silent) == b""


@over(["httptools"], ["wsgi", "asgi"])
def test_trickling_buys_a_head_no_time(pairing, hasty):
    with hasty("request__read_timeout").connect() as client:
        client.socket.sendall(b"GET / HTTP/1.1\r\nX: ")
        wait_until(
            lambda: client.socket.send(b"x") and select.select([client.socket], [], [], 0)[0],
            "a refusal",
        )
        assert client.receive().status == 408


@over(["httptools"], ["wsgi", "asgi"])
def test_the_read_timeout_spares_a_slow_app_and_an_idle_connection(pairing, hasty):
    server = hasty("request__read_timeout")
    with server.connect() as client:
        assert client.request("POST", "/", b"x", act("respond", steps=[1.2, b"late"])).status == 200
        with server.connect() as silent:
            read_to_end(silent)
        assert client.get().status == 200


@over(["httptools", "fastcgi"], ["wsgi", "asgi"])
def test_an_idle_connection_is_closed_quietly(pairing, hasty):
    with hasty("keepalive_timeout").connect() as client:
        assert client.get(headers=act("respond", steps=[0.4, b"late"])).body == b"late"
        assert read_to_end(client) == b""


@over(["httptools", "fastcgi"])
def test_a_client_that_takes_nothing_is_dropped(pairing, hasty):
    server, notes = hasty("request__write_timeout"), pairing.file()
    with server.logging_no_failure(), server.connect() as client:
        client.send(headers=act("respond", steps=[("fill", 2000, 500_000)], notes=notes.name))
        assert notes_in(notes) == ["over"]
        with pytest.raises(CutResponse):
            client.receive()


@over(["httptools"], ["wsgi", "asgi"])
def test_connections_past_the_limit_get_503_until_others_close(fleet, pairing):
    server = fleet.twin(pairing, max_connections=4)
    with contextlib.ExitStack() as stack:
        held = [stack.enter_context(server.connect()) for _ in range(4)]
        assert [client.get().status for client in held] == [200] * 4
        assert server.request().status == 503
        assert [client.get().status for client in held] == [200] * 4
    wait_until(lambda: server.request().status == 200, "room for a connection")


@over(["httptools"], ["wsgi"])
def test_a_malformed_head_that_comes_while_the_worker_is_busy_is_not_left_to_time_out(pairing):
    gate = pairing.file()
    with pairing.connect() as holder:
        holder.send(headers=act("respond", steps=[b"held", ("wait", gate.name)]))
        read_until(holder, b"held")
        with pairing.connect() as client:
            client.socket.sendall(b"GET / HTTP/1.1\n")
            try:
                wait_until(lambda: pairing.server.status()["queue_depth"], "it to queue")
            finally:
                gate.touch()
            assert client.receive().status == 400
