"""What an app sees of a request, whichever way it came."""

import contextlib
import random
import socket
import zlib

import pytest

from tests.harness.clients import CutResponse
from tests.integration.conformance.pairings import CGI, HTTP, act, answer, over


def test_the_parts_of_a_request_reach_the_app(pairing):
    headers = {"Content-Type": "text/x; a=b", "X-Thing": "caf\xe9  au\tlait", "Host": "a.test:81"}
    seen = pairing.sees("PUT", "/a%20b/c+d;e?x=%20&y=?+", b"\0\r\n\xff", headers)

    assert (seen["method"], seen["mount"], seen["path"]) == ("PUT", "", "/a b/c+d;e")
    assert (seen["query"], seen["body"]) == (b"x=%20&y=?+", b"\0\r\n\xff")
    assert (seen["scheme"], seen["client"]) == ("http", "127.0.0.1")
    assert seen["headers"] == {"content-length": "4"} | {k.lower(): v for k, v in headers.items()}


def test_nothing_of_one_request_shows_in_the_next(pairing):
    plain = pairing.sees()
    pairing.sees("POST", "/other?q", b"body", {"Cookie": "a=1", "X-Forwarded-Proto": "https"})
    again = pairing.sees()

    for seen in (plain, again):
        seen["native"].pop("REMOTE_PORT", None), seen["native"].pop("client", None)
    assert again == plain
    assert (plain["headers"], plain["query"], plain["body"]) == ({"host": "localhost"}, b"", b"")


def test_requests_that_differ_in_one_byte_are_told_apart(pairing):
    for digit in "0011210":
        seen = pairing.sees("GET", f"/p{digit}?q{digit}", headers={f"X-{digit}": "v", "A": digit})
        assert (seen["path"], seen["query"]) == (f"/p{digit}", f"q{digit}".encode())
        assert seen["headers"] == {"host": "localhost", f"x-{digit}": "v", "a": digit}


@over(["httptools", *CGI], ["wsgi", "asgi"])
def test_a_request_that_keeps_coming_is_read_as_it_was_at_first(pairing):
    """A worker learns the shape of such a request, and then reads it by a faster way."""
    values = [
        "v",
        "",
        "caf\xe9",
        "a\tb",
        "x" * 200,
        "\x0cHTTP_B" if pairing.protocol in CGI else ":",
    ]
    for number in range(330):
        value, body = values[number % 6], b"." * (1 + number % 3)
        seen = pairing.sees("POST", f"/%C3%B6{number}?{number}", body, {"A": value, "B": "b"})
        assert (seen["path"], seen["query"], seen["body"]) == (f"/ö{number}", b"%d" % number, body)
        assert (seen["headers"].get("a", ""), seen["headers"]["b"]) == (value, "b")


def test_any_method_is_served(pairing):
    for method in ("DELETE", "PATCH", "OPTIONS", "PROPFIND", "QUERY", "MADE-UP"):
        seen = pairing.sees(method, "/", b"body")
        assert (seen["method"], seen["body"]) == (method, b"body")


def test_a_path_in_utf8_round_trips(pairing, proxied):
    for way in (pairing, proxied):
        seen = way.sees("GET", "/%C3%B6/%25C3")
        assert seen["path"] == "/ö/%C3"
        if way.gateway == "asgi":
            assert seen["native"]["raw_path"] == b"/%C3%B6/%25C3"
        else:
            assert seen["native"]["PATH_INFO"] == "/\xc3\xb6/%C3"


def test_a_raw_utf8_target_round_trips(pairing, proxied):
    for way in (pairing, proxied):
        seen = way.sees("GET", "/ö?q=ö".encode().decode("latin-1"))
        assert (seen["path"], seen["query"]) == ("/ö", "q=ö".encode())


def test_a_path_that_is_not_utf8_is_served(pairing):
    assert pairing.sees("GET", "/%FF%zz%")["path"] == "/\ufffd%zz%"


def test_repeated_headers_keep_their_order(pairing, proxied):
    headers = [("Accept", "a"), ("Cookie", "x=1"), ("accept", "b"), ("Cookie", "y=2")]
    seen = proxied.sees(headers=headers)["headers"]
    assert (seen["accept"], seen["cookie"]) == ("a, b", "x=1; y=2")


@pytest.mark.parametrize("order", [1, -1])
def test_an_underscore_never_stands_in_for_a_hyphen(pairing, proxied, order):
    headers = [("X-Foo", "true"), ("X_Foo", "false"), ("Content_Length", "9")][::order]
    for way in (pairing, proxied) if pairing.protocol == "http" else (proxied,):
        seen = way.sees(headers=headers)["headers"]
        assert seen["x-foo"] == "true"
        assert "content-length" not in seen
        assert "x-foo" not in way.sees(headers={"X_Foo": "false"})["headers"]


@pytest.mark.parametrize("target", ["/app/x", "/x"])
@over(["httptools", *CGI], ["wsgi", "asgi"])
def test_root_path_holds_whether_or_not_the_proxy_stripped_it(fleet, pairing, target):
    mounted = fleet.twin(pairing, root_path="/app")
    seen = mounted.sees("GET", target)["native"]
    if pairing.gateway == "asgi":
        assert (seen["root_path"], seen["path"]) == ("/app", "/app/x")
    else:
        assert (seen["SCRIPT_NAME"], seen["PATH_INFO"]) == ("/app", "/x")
    assert mounted.sees("GET", "/apple")["path"] == "/apple"


def test_bodies_of_every_size_arrive_whole(pairing):
    for size in (1, 65_535, 65_536, 262_144, 262_145, 3_000_000):
        body = random.Random(size).randbytes(size)
        assert pairing.sees("POST", "/", body, act("digest")) == (size, zlib.crc32(body))


def test_a_request_may_arrive_byte_by_byte(pairing):
    with pairing.connect() as client:
        for byte in client.encode("POST", "/slow?q", b"body"):
            client.socket.sendall(bytes([byte]))
        seen = answer(client.receive())
    assert (seen["path"], seen["query"], seen["body"]) == ("/slow", b"q", b"body")


def test_a_half_arrived_request_holds_no_worker(pairing, cleanup):
    clients = [cleanup.enter_context(pairing.connect()) for _ in range(8)]
    request = clients[0].encode("POST", "/", b"x" * 1000)
    cuts = [10, len(request) - 500] * 4
    for client, cut in zip(clients, cuts, strict=True):
        client.socket.sendall(request[:cut])

    assert pairing.request().status == 200
    for client, cut in zip(clients, cuts, strict=True):
        client.socket.sendall(request[cut:])
        assert answer(client.receive())["body"] == b"x" * 1000


def test_a_cut_body_never_looks_whole_to_the_app(pairing):
    with pairing.logging_no_failure(), pairing.connect() as client:
        client.socket.sendall(client.encode("POST", "/", b"x" * 1000)[:-500])
        client.socket.shutdown(socket.SHUT_WR)
        with contextlib.suppress(CutResponse):
            assert client.receive().status != 200


def test_a_body_that_the_app_ignores_does_not_cost_the_response(pairing, proxied):
    for way in (pairing, proxied):
        response = way.request("POST", "/", bytes(8_000_000), act("respond", whole=b"no need"))
        assert response.body == b"no need"


@over([*HTTP, "fastcgi"])
def test_pipelined_requests_are_answered_in_order(pairing):
    with pairing.connect() as client:
        bodies = [b"%d" % number * (number % 3) for number in range(60)]
        requests = [client.encode("POST", f"/{n}", body) for n, body in enumerate(bodies)]
        client.socket.sendall(b"".join(requests))
        for number, body in enumerate(bodies):
            seen = answer(client.receive())
            assert (seen["path"], seen["body"]) == (f"/{number}", body)
