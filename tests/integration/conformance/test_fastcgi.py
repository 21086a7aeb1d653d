"""FastCGI's records, and the variables that it shares with uwsgi."""

import struct

import pytest

from tests.harness.clients import FastCgiClient, connect, fastcgi_record
from tests.integration.conformance.pairings import CGI, act, answer, over, read_to_end

BEGIN, ABORT, END, PARAMS, STDIN, STDOUT = range(1, 7)
GET_VALUES, GET_VALUES_RESULT, UNKNOWN_TYPE = 9, 10, 11

fastcgi = over(["fastcgi"])


def records_of(data):
    while data:
        _, kind, request_id, size, padding = struct.unpack_from("!BBHHBx", data)
        yield kind, request_id, data[8 : 8 + size]
        data = data[8 + size + padding :]


def padded(kind, content, request_id):
    return struct.pack("!BBHHBx", 1, kind, request_id, len(content), 5) + content + b"12345"


@fastcgi
def test_management_records_are_answered_between_requests(pairing):
    with pairing.connect() as client:
        for _ in range(2):
            names = b"\x0e\x00FCGI_MAX_CONNS\x0f\x00FCGI_MPXS_CONNS"
            client.socket.sendall(fastcgi_record(GET_VALUES, names, 0) + fastcgi_record(77, b"", 0))
            assert client.receive_record() == (GET_VALUES_RESULT, b"\x0f\x01FCGI_MPXS_CONNS0")
            assert client.receive_record() == (UNKNOWN_TYPE, b"M" + bytes(7))
            assert client.get().status == 200


@fastcgi
def test_leftovers_of_a_finished_request_are_ignored(pairing):
    with pairing.connect() as client:
        assert client.get().status == 200
        client.socket.sendall(fastcgi_record(ABORT) + fastcgi_record(STDIN))
        assert answer(client.get("/next"))["path"] == "/next"


@fastcgi
def test_records_may_be_small_padded_and_of_any_request_id(pairing):
    headers = act("respond", whole=b"done")
    data = b""
    for kind, _, content in records_of(FastCgiClient.encode("POST", "/", b"ab", headers, keep=0)):
        pieces = [content] if kind == BEGIN else [bytes([byte]) for byte in content] or [b""]
        data += b"".join(padded(kind, piece, 513) for piece in pieces)
    with pairing.connect() as client:
        client.socket.sendall(data)
        records = list(records_of(read_to_end(client)))

    assert {request_id for _, request_id, _ in records} == {513}
    assert records[-2:] == [(STDOUT, 513, b""), (END, 513, bytes(8))]
    assert b"".join(content for *_, content in records[:-1]).endswith(b"\r\n\r\ndone")


@fastcgi
def test_a_body_with_no_length_is_read_to_its_last_record(pairing):
    variables = {"CONTENT_LENGTH": "", "HTTP_TRANSFER_ENCODING": "chunked"}
    assert pairing.sees("POST", "/", b"x" * 70_000, variables=variables)["body"] == b"x" * 70_000


@fastcgi
def test_malformed_requests_are_refused(pairing):
    encode = FastCgiClient.encode
    begin, end = encode()[:16], fastcgi_record(PARAMS) + fastcgi_record(STDIN)
    for status, data in [
        (400, encode("POST", "/", b"four", variables={"CONTENT_LENGTH": "5"})),
        (400, encode("POST", "/", b"four", variables={"CONTENT_LENGTH": "3"})),
        (400, encode("POST", "/", variables={"CONTENT_LENGTH": "3"})),
        (400, encode("POST", "/", b"four")[:-8] + fastcgi_record(ABORT)),
        (400, begin + fastcgi_record(PARAMS, b"\x05\x05short") + end),
        (400, begin + fastcgi_record(PARAMS, b"\xff\xff\xff\xff\x00") + end),
        (400, begin + fastcgi_record(BEGIN, begin[8:], 2)),
        (400, b"GET / HTTP/1.1\r\n\r\n"),
        (501, fastcgi_record(BEGIN, struct.pack("!HB5x", 2, 0)) + encode()[16:]),
    ]:
        with pairing.connect() as client:
            client.socket.sendall(data)
            assert client.receive().status == status, data
            read_to_end(client)


@over(["uwsgi"])
def test_malformed_uwsgi_packets_are_refused(pairing):
    for data in (b"GET / HTTP/1.1\r\n\r\n", b"\0\3\0\0\5\0a", b"\0\3\0\0\1\0a", bytes(4)):
        assert pairing.send_raw(data).status == 400, data


@over(CGI)
def test_malformed_variables_are_refused(pairing):
    for variables in ({"REQUEST_METHOD": None}, {"CONTENT_LENGTH": "-1"}):
        assert pairing.request(variables=variables).status == 400, variables


@over(CGI)
def test_odd_variables_harm_nothing(pairing):
    for value in ("", "9" * 5000, "\xb2", "x"):
        names = ("SERVER_NAME", "SERVER_PORT", "REMOTE_PORT", "SERVER_PROTOCOL", "wsgi.input", "")
        assert pairing.request(variables=dict.fromkeys(names, value)).status == 200


@over(CGI)
@pytest.mark.parametrize("variables", [{"HTTPS": "on"}, {"REQUEST_SCHEME": "https"}])
def test_the_proxys_variables_give_the_scheme(pairing, variables):
    assert pairing.sees(variables=variables)["scheme"] == "https"
    assert pairing.sees(variables={"HTTPS": "off"})["scheme"] == "http"


@over(CGI, ["wsgi"])
def test_the_proxys_own_variables_reach_a_wsgi_app(pairing):
    variables = {"SSL_PROTOCOL": "TLSv1.3", "wsgi.version": "2", "HTTP_CONTENT_LENGTH": "9"}
    environ = pairing.sees(variables=variables)["native"]
    assert (environ["SSL_PROTOCOL"], environ["wsgi.version"]) == ("TLSv1.3", (1, 0))
    assert "HTTP_CONTENT_LENGTH" not in environ


@fastcgi
def test_one_unix_socket_serves_http_and_fastcgi(pairing):
    for protocol in ("fastcgi", "http", "fastcgi"):
        with connect(pairing.server.address, protocol) as client:
            assert answer(client.get("/here"))["path"] == "/here"
