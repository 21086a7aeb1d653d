"""RFC 9112, with the same outcome from both parsers."""

import socket

import pytest

from tests.harness.clients import CutResponse
from tests.integration.conformance.pairings import (
    HTTP,
    act,
    answer,
    chunked,
    head,
    over,
    read_to_end,
    read_until,
)

pytestmark = over(HTTP)

CHUNKED = "Transfer-Encoding: chunked"
CONTINUE = b"HTTP/1.1 100 Continue\r\n\r\n"
SMUGGLED = head(start="GET /smuggled HTTP/1.1")

REFUSED = {
    "length and coding": (400, head("Content-Length: 5", CHUNKED) + chunked()),
    "coding and length": (400, head(CHUNKED, "Content-Length: 5") + chunked()),
    "two lengths": (400, head("Content-Length: 1", "Content-Length: 2") + b"ab"),
    "two equal lengths": (400, head("Content-Length: 1", "Content-Length: 1") + b"a"),
    **{
        f"length {text!r}": (400, head(f"Content-Length: {text}") + b"a")
        for text in ("1, 1", "+1", "-1", "0x1", "1_0", "1 1", "", "\xb9", "9" * 30)
    },
    **{
        f"coding {text!r}": (400, head(f"Transfer-Encoding: {text}") + chunked())
        for text in ("gzip", "identity", "chunked, gzip", "xchunked", "\x0bchunked", "")
    },
    "layered codings": (501, head("Transfer-Encoding: gzip, chunked") + chunked()),
    "chunked twice": (400, head(CHUNKED, CHUNKED) + chunked()),
    "chunked in 1.0": (400, head(CHUNKED, start="POST / HTTP/1.0") + chunked()),
    "space before colon": (400, head("Content-Length : 1") + b"a"),
    "folded line": (400, head("X-A: a", " b")),
    "folded first line": (400, b"GET / HTTP/1.1\r\n Host: a\r\n\r\n"),
    "no colon": (400, head("X-A")),
    "no name": (400, head(": a")),
    **{f"value {text!r}": (400, head(f"X-A: a{text}b: c")) for text in "\0\r\n\x7f"},
    "bare LF": (400, b"GET / HTTP/1.1\nHost: a\n\n"),
    "no host": (400, b"GET / HTTP/1.1\r\n\r\n"),
    "two hosts": (400, head("Host: localhost")),
    "bad host": (400, b"GET / HTTP/1.1\r\nHost: a/b\r\n\r\n"),
    **{
        f"line {text!r}": (400, head(start=text))
        for text in (
            *("GET /", "GET  / HTTP/1.1", "GET / HTTP/1.1 ", "GET /a b HTTP/1.1", "GET / http/1.1"),
            *("GET a HTTP/1.1", "GET * HTTP/1.1", "GET /\0 HTTP/1.1", "GET\t/\tHTTP/1.1"),
            *("get / HTTP/1.1", "CONNECT a:443 HTTP/1.1", "GET http://u@a/ HTTP/1.1"),
        )
    },
    "HTTP/2": (505, b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"),
    "TLS": (400, b"\x16\x03\x01\x02\x00\x01"),
    **{
        f"chunks {body!r}": (400, head(CHUNKED) + body + b"0\r\n\r\n")
        for body in (
            *(b"1\na\r\n", b"1\r\na\n", b"1\r\nab\r\n", b"0x1\r\na\r\n", b"+1\r\na\r\n", b"\r\n"),
            *(b" 1\r\na\r\n", b"1;a\nb\r\na\r\n", b"1;a\rb\r\na\r\n", b"1" * 17 + b"\r\n"),
            b"0\r\nno colon\r\n",
        )
    },
}


def test_what_could_be_misread_is_refused_and_ends_the_connection(pairing):
    with pairing.logging_no_failure(), pairing.connect() as bystander:
        for name, (status, data) in REFUSED.items():
            with pairing.connect() as client:
                client.socket.sendall(data + SMUGGLED)
                assert client.receive().status == status, name
                assert client.unread + read_to_end(client) == b"", name
            assert bystander.get().status == 200, name


def test_what_can_never_be_a_head_is_refused_without_waiting(pairing):
    for data in (b"\x16\x03\x01", b"GET / HTTP/1.1\n"):
        assert pairing.send_raw(data).status == 400


def test_chunks_are_decoded_and_trailers_dropped(pairing):
    body = b'3;a=b;c="d e"\r\none\r\n00A\r\n\r\n0\r\n\r\nxyz\r\n0;z\r\nX-Late: 1\r\nHost: b\r\n\r\n'
    with pairing.connect() as client:
        client.socket.sendall(
            head("Transfer-Encoding: Chunked") + body + head(start="GET /2 HTTP/1.1")
        )
        seen = answer(client.receive())
        assert seen["body"] == b"one\r\n0\r\n\r\nxyz"
        assert seen["headers"]["host"] == "localhost" and "x-late" not in seen["headers"]
        assert answer(client.receive())["path"] == "/2"


def test_a_body_is_never_taken_for_a_request(pairing):
    for method in ("GET", "POST"):
        with pairing.connect() as client:
            client.send(method, "/", SMUGGLED, act("respond", whole=b"unread"))
            assert client.receive().body == b"unread"
            if client.is_reusable:
                assert answer(client.get("/next"))["path"] == "/next"


def test_blank_lines_between_requests_are_skipped(pairing):
    with pairing.connect() as client:
        client.socket.sendall(b"\r\n" + head("Content-Length: 1") + b"a\r\n\r\n" + head())
        assert [answer(client.receive())["body"] for _ in range(2)] == [b"a", b""]


def test_space_around_a_value_is_dropped(pairing):
    seen = answer(pairing.send_raw(head("X-A:\t a b \t", "X-B:c", "Content-Length: 01 ") + b"z"))
    assert (seen["headers"]["x-a"], seen["headers"]["x-b"], seen["body"]) == ("a b", "c", b"z")


def test_a_whole_url_overrules_the_host(pairing):
    seen = pairing.sees("GET", "http://other.test:81/a?b")
    assert (seen["headers"]["host"], seen["path"], seen["query"]) == ("other.test:81", "/a", b"b")
    assert pairing.sees("GET", "http://other.test")["path"] == "/"
    assert pairing.sees("OPTIONS", "*")["path"] == "*"


@pytest.mark.parametrize("framing", ["Content-Length: 4", CHUNKED])
def test_an_offer_of_h2c_is_served_as_http_1_1(pairing, framing):
    offer = ("Connection: Upgrade, HTTP2-Settings", "Upgrade: h2c", "HTTP2-Settings: AAEAAEAA")
    body = chunked(b"body") if framing == CHUNKED else b"body"
    with pairing.connect() as client:
        client.socket.sendall(head(*offer, framing) + body + head(*offer))
        assert [answer(client.receive())["body"] for _ in range(2)] == [b"body", b""]


@pytest.mark.parametrize("framing", ["Content-Length: 4", CHUNKED])
def test_expect_gets_exactly_one_100(pairing, framing):
    with pairing.connect() as client:
        client.socket.sendall(head("Expect: 100-Continue", "Connection: close", framing))
        assert read_until(client, b"\r\n\r\n") == CONTINUE
        for byte in chunked(b"body") if framing == CHUNKED else b"body":
            client.socket.sendall(bytes([byte]))
        rest = read_to_end(client)
    assert rest.startswith(b"HTTP/1.1 200 ") and b"'body': b'body'" in rest


def test_expect_gets_a_final_status_if_the_body_is_not_wanted(pairing):
    expect = "Expect: 100-continue"
    with pairing.connect() as client:
        client.socket.sendall(head(expect, f"Content-Length: {2**31}"))
        assert read_to_end(client).startswith(b"HTTP/1.1 413 ")
    if pairing.gateway == "asgi":
        with pairing.connect() as client:
            client.socket.sendall(head(expect, "Content-Length: 4", *act("respond", status=403)))
            assert read_to_end(client).startswith(b"HTTP/1.1 403 ")


def test_http_1_0_gets_no_100_and_no_chunks(pairing):
    lines = ("Expect: 100-continue", "Content-Length: 1", *act("respond", steps=[b"a", b"b"]))
    with pairing.connect() as client:
        client.socket.sendall(
            head(*lines, "Connection: keep-alive", start="POST / HTTP/1.0") + b"."
        )
        response = read_to_end(client)
    assert response.startswith(b"HTTP/1.1 200 ") and response.endswith(b"\r\n\r\nab")


def test_http_1_0_needs_no_host_and_is_kept_only_on_request(pairing):
    with pairing.connect() as client:
        client.socket.sendall(b"GET / HTTP/1.0\r\nConnection: Keep-Alive\r\n\r\n")
        assert client.receive().header("connection") == "keep-alive"
        client.socket.sendall(b"GET / HTTP/1.0\r\n\r\n")
        native = answer(client.receive())["native"]
        assert read_to_end(client) == b""
    assert native.get("SERVER_PROTOCOL") == "HTTP/1.0" or native["http_version"] == "1.0"


def test_a_reset_tells_http_1_0_of_a_cut_body(pairing):
    lines = act("respond", steps=[b"part", ("fail",)])
    with pytest.raises(CutResponse):
        pairing.send_raw(head(*lines, start="GET / HTTP/1.0"))


@pytest.mark.parametrize("side", ["client", "app"])
def test_either_side_may_close_the_connection(pairing, side):
    close = [("Connection", "close")]
    lines = close if side == "client" else act("respond", headers=close)
    with pairing.connect() as client:
        client.socket.sendall(head(*lines) + SMUGGLED)
        assert client.receive().header("connection") == "close"
        assert client.unread + read_to_end(client) == b""


def test_a_client_that_half_closes_is_answered(pairing):
    with pairing.connect() as client:
        client.socket.sendall(head("Content-Length: 1") + b"a")
        client.socket.shutdown(socket.SHUT_WR)
        assert answer(client.receive())["body"] == b"a"


def test_a_response_has_one_date(pairing):
    assert pairing.request().header("date").endswith(" GMT")
    response = pairing.do("respond", headers=[("date", "then")])
    assert [value for name, value in response.headers if name == "date"] == ["then"]
