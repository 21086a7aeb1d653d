"""What a client gets of a response, whichever way it goes."""

import random

import pytest

from tests.apps.specimen import SECRET, block
from tests.harness.clients import CutResponse
from tests.integration.conformance.pairings import act, notes_in, over, read_until

EVENT_STREAM = [("Content-Type", "text/event-stream; charset=utf-8")]


def test_status_headers_and_body_arrive_as_given(pairing):
    headers = [("set-cookie", "a=1"), ("x-b", "caf\xe9"), ("set-cookie", "c=2"), ("x-empty", "")]
    response = pairing.do("respond", status=418, headers=headers, steps=[b"a\r", b"", b"\n\0\xff"])

    assert (response.status, response.body) == (418, b"a\r\n\0\xff")
    assert [field for field in response.headers if field[0] in dict(headers)] == headers


def test_responses_that_differ_in_one_byte_are_told_apart(pairing):
    for status, value, size in [(200, "a", 1), (200, "a", 2), (200, "b", 2), (201, "b", 2)] * 2:
        response = pairing.do("respond", status=status, headers=[("x", value)], whole=b"." * size)
        assert (response.status, response.header("x"), len(response.body)) == (status, value, size)
        assert response.header("content-length") == str(size)


@pytest.mark.parametrize("has_length", [True, False])
def test_bodies_of_every_size_arrive_whole(pairing, has_length):
    for count, size in [(0, 0), (1, 32_768), (1, 65_529), (300, 7), (3, 2_000_000)]:
        headers = [("Content-Length", str(count * size))] if has_length else []
        response = pairing.do("respond", headers=headers, steps=[("fill", count, size)])
        assert response.body == b"".join(block(number, size) for number in range(count))


@pytest.mark.parametrize("method, status", [("HEAD", 200), ("GET", 204), ("GET", 304)])
def test_a_bodiless_response_has_no_body_and_the_next_one_parses(pairing, method, status):
    sized = {"whole": b"body", "headers": [("Content-Length", "4")]}
    for way in ({"whole": b"body"}, {"steps": [b"bo", b"dy"]}, {"steps": []}, sized):
        with pairing.connect() as client:
            response = client.request(method, headers=act("respond", status=status, **way))
            assert (response.status, response.body) == (status, b"")
            if status == 204:
                assert not response.header("content-length")
                assert not response.header("transfer-encoding")
            elif way is sized:
                assert response.header("content-length") == "4"
            if pairing.protocol == "uwsgi":
                assert client.unread + client.socket.recv(100) == b""
            else:
                assert client.get(headers=act("respond", whole=b"next")).body == b"next"


def test_head_does_not_invent_a_length_of_zero(pairing):
    assert pairing.do("respond", "HEAD", whole=b"").header("content-length") is None


def test_head_ends_an_endless_stream(pairing):
    notes = pairing.file()
    with pairing.logging_no_failure():
        assert pairing.do("respond", "HEAD", steps=[("endless",)], notes=notes.name).status == 200
        assert notes_in(notes) == ["over"]


def test_the_apps_transfer_encoding_is_ignored(pairing):
    for way in ({"whole": b"body"}, {"steps": [b"bo", b"dy"]}):
        response = pairing.do("respond", headers=[("Transfer-Encoding", "chunked")], **way)
        assert response.body == b"body"
        assert not (response.header("content-length") and response.header("transfer-encoding"))


@pytest.mark.parametrize("kind", ["RuntimeError", "SystemExit"])
def test_an_exception_gives_500_and_only_the_log_has_the_traceback(pairing, kind):
    with pairing.logging(f"{kind}: {SECRET}"), pairing.connect() as client:
        response = client.get(headers=act("fail", kind=kind))
        assert (response.status, response.body) == (500, b"500 Internal Server Error\n")
        if client.is_reusable:
            assert client.get().status == 200


def test_an_exception_before_the_body_replaces_the_head(pairing):
    response = pairing.do("respond", headers=[("X-Lost", "1")], steps=[("fail",)])
    assert (response.status, response.header("x-lost")) == (500, None)


def test_an_app_that_gives_no_response_gets_500(pairing):
    with pairing.logging("BadResponse"):
        assert pairing.do("return_early").status == 500


def test_a_head_that_could_be_misread_never_reaches_the_wire(pairing):
    texts = [f"a{bad}X-Injected: 1" for bad in ("\r\n", "\n", "\r", "\0")]
    fields = [
        *[("X-A", text) for text in [*texts, "a\r\n", "a\r\n b"]],
        *[(text, "a") for text in [*texts, "", "X A", "X-A:"]],
        *[("Content-Length", text) for text in ("-1", "4, 4", "four", "")],
    ]
    ways = [{"headers": [field]} for field in fields]
    ways.append({"headers": [("Content-Length", "4"), ("Content-Length", "5")]})
    ways += [{"status": status} for status in (*[f"200 {text}" for text in texts], "OK", 42, 100)]
    for way in ways * 2:  # twice, since heads are cached
        response = pairing.do("respond", whole=b"body", **way)
        assert (response.status, response.header("x-injected")) == (500, None), way


@pytest.mark.parametrize("headers", [[], [("Content-Length", "100")], EVENT_STREAM])
def test_a_failure_mid_body_never_looks_complete(fleet, pairing, proxied, headers):
    unkept = fleet.behind_nginx(pairing, keepalive=False)
    for way in (pairing, proxied, unkept) if pairing.protocol == "fastcgi" else (pairing, proxied):
        with way.logging(SECRET), pytest.raises(CutResponse):
            response = way.do("respond", headers=headers, steps=[b"part", 0.01, ("fail",)])
            if response.status == 502:  # nginx learned of it before it had passed on the head
                raise CutResponse


def test_a_body_short_of_its_length_looks_cut(pairing):
    with pairing.logging("shorter than its Content-Length"), pytest.raises(CutResponse):
        pairing.do("respond", headers=[("Content-Length", "5")], steps=[b"four"])


def test_a_body_is_cut_at_its_length(pairing):
    with pairing.logging("longer than its Content-Length"), pairing.connect() as client:
        headers = act("respond", headers=[("Content-Length", "3")], steps=[b"ab", b"cd", b"ef"])
        assert client.get(headers=headers).body == b"abc"
        if client.is_reusable:
            assert client.get().status == 200


@pytest.mark.parametrize("route", ["direct", "nginx"])
def test_each_event_arrives_before_the_next_is_made(pairing, proxied, route):
    first, second, notes = pairing.file(), pairing.file(), pairing.file()
    steps = [b"data: 1\n\n", ("wait", first.name), b"data: 2\n\n", ("wait", second.name)]
    headers = act("respond", headers=EVENT_STREAM, steps=[*steps, ("endless",)], notes=notes.name)
    with pairing.logging_no_failure():
        with (pairing if route == "direct" else proxied).connect() as client:
            try:
                client.send(headers=headers)
                read_until(client, b"data: 1\n\n")
                first.touch()
                read_until(client, b"data: 2\n\n")
            finally:
                first.touch(), second.touch()
        notes_in(notes)
    assert notes_in(notes) == ["over"]


def test_a_large_block_goes_on_being_sent_while_the_app_makes_the_next(pairing):
    gate = pairing.file()
    steps = [("fill", 1, 3_900_000), b"END", ("wait", gate.name)]
    with pairing.connect() as client:
        client.send(headers=act("respond", steps=steps))
        try:
            read_until(client, b"END")
        finally:
            gate.touch()


@pytest.mark.parametrize("pause", ["wait", "block"])
def test_the_last_of_many_small_pieces_is_not_held_back(pairing, pause):
    gate = pairing.file()
    with pairing.connect() as client:
        client.send(headers=act("respond", steps=[("fill", 21, 3), b"END", (pause, gate.name)]))
        try:
            client.unread = read_until(client, b"END")
        finally:
            gate.touch()
        assert client.receive().body == b"".join(block(n, 3) for n in range(21)) + b"END"


def test_a_failure_after_many_small_pieces_looks_cut(pairing):
    with pytest.raises(CutResponse):
        pairing.do("respond", steps=[("fill", 21, 3), ("fail",)])


def test_a_slow_reader_holds_no_worker(pairing, cleanup):
    file = pairing.file(bytes(20_000_000))
    acts = [act("respond", steps=[("fill", 1, 4_000_000)]) for _ in range(4)]
    if pairing.protocol != "fastcgi":
        acts += [act("send_file", name=file.name)] * 4
    clients = [cleanup.enter_context(pairing.connect()) for _ in acts]
    for client, headers in zip(clients, acts, strict=True):
        client.send(headers=headers)
        client.unread = client.socket.recv(1)

    assert pairing.request().status == 200
    assert len(clients[0].receive().body) == 4_000_000
    assert len(clients[-1].receive().body) in (4_000_000, 20_000_000)
    file.unlink()


@pytest.mark.parametrize("size", [0, 100, 1_000_000])
def test_a_file_is_sent_whole(pairing, size):
    content = random.Random(size).randbytes(size)
    file = pairing.file(content)
    for headers in ([], [("Content-Length", str(size))]):
        with pairing.connect() as client:
            assert client.get(headers=act("send_file", name=file.name, headers=headers)).body == (
                content
            )
            if client.is_reusable:
                assert client.get().status == 200
    assert pairing.do("send_file", "HEAD", name=file.name).body == b""
    file.unlink()


@over(["httptools", "uwsgi"])
def test_a_file_that_shrinks_on_its_way_looks_cut(pairing):
    file = pairing.file(b"")
    with file.open("r+b") as sparse, pairing.connect() as client:
        sparse.truncate(200_000_000)
        client.send(headers=act("send_file", name=file.name))
        client.unread = client.socket.recv(1)
        sparse.truncate(0)
        with pytest.raises(CutResponse):
            client.receive()
