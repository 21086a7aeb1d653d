"""Whose word counts about a request's client, scheme and user."""

import ipaddress
import struct

import pytest

from tests.harness.clients import CutResponse, FastCgiClient, connect
from tests.harness.server import run_fpm
from tests.integration.conformance.pairings import CGI, answer, over

APP = "tests.apps.specimen:wsgi"
FORWARDED = {"X-Forwarded-For": "192.0.2.1", "X-Forwarded-Proto": "https"}
V2 = b"\r\n\r\n\0\r\nQUIT\n"


def v2(client, server, extra=b""):
    client, server = ipaddress.ip_address(client), ipaddress.ip_address(server)
    block = client.packed + server.packed + struct.pack("!HH", 1234, 443) + extra
    return V2 + struct.pack("!BBH", 0x21, 0x11 if client.version == 4 else 0x21, len(block)) + block


def who(seen):
    return seen["client"], seen["scheme"]


@pytest.fixture
def trusting(fleet, pairing):
    return fleet.twin(pairing, trusted_proxies="127.0.0.1, 10.0.0.0/8", trust_remote_user="yes")


@pytest.fixture
def behind_tcp_proxy(fleet, pairing):
    return fleet.twin(pairing, listen__proxy_protocol="yes")


@over(["httptools", "h11"])
def test_by_default_only_the_scheme_of_a_local_proxy_counts(pairing):
    assert who(pairing.sees(headers=FORWARDED)) == ("127.0.0.1", "https")
    with connect(pairing.server.address) as client:
        assert who(answer(client.get(headers=FORWARDED))) == (None, "https")
        assert who(answer(client.get())) == (None, "http")
    assert pairing.settled_log().count("not in trusted_proxies") == 1


@over(["httptools"], ["wsgi", "asgi"])
def test_forwarded_for_is_read_from_the_right(pairing, trusting):
    with trusting.connect() as client:
        for hops, expected in [
            (["192.0.2.1"], "192.0.2.1"),
            (["198.51.100.9, 192.0.2.1, 10.1.1.1"], "192.0.2.1"),
            (["198.51.100.9", "192.0.2.1"], "192.0.2.1"),
            (["10.2.2.2,10.1.1.1"], "10.2.2.2"),
            (["192.0.2.1:99"], "192.0.2.1"),
            (["[2001:db8::1]:99"], "2001:db8::1"),
            (["::ffff:192.0.2.1"], "192.0.2.1"),
            (["192.0.2.1, unknown"], "127.0.0.1"),
            (["2001:db8::1%<any text>"], "127.0.0.1"),
            ([], "127.0.0.1"),
        ]:
            response = client.get(headers=[("X-Forwarded-For", each) for each in hops])
            assert answer(response)["client"] == expected, hops
    with connect(trusting.server.address) as client:
        assert answer(client.get(headers=FORWARDED))["client"] is None


def test_with_everyone_trusted_the_rightmost_address_is_the_client(serve):
    server = serve(APP, "--workers", 1, trusted_proxies="*")
    headers = {"X-Forwarded-For": "198.51.100.9, 192.0.2.1", "X-Forwarded-Proto": "http, https"}
    assert who(answer(server.get(headers=headers))) == ("192.0.2.1", "https")


@over(CGI, ["wsgi", "asgi"])
def test_over_cgi_protocols_forwarding_headers_are_the_clients_words(pairing, trusting):
    seen = trusting.sees(headers=FORWARDED, variables={"REMOTE_ADDR": "10.0.0.7"})
    assert who(seen) == ("10.0.0.7", "http")
    assert seen["headers"]["x-forwarded-for"] == "192.0.2.1"


@over(CGI, ["wsgi"])
def test_remote_user_reaches_the_app_only_if_trusted(pairing, proxied, trusting):
    assert "REMOTE_USER" not in proxied.sees(headers={"Authorization": "Basic YTpi"})["native"]
    assert trusting.sees(variables={"REMOTE_USER": "a"})["native"]["REMOTE_USER"] == "a"


def serves_fastcgi(address):
    with connect(address) as client:
        client.socket.sendall(FastCgiClient.encode())
        return client.socket.recv(1) == b"\x01"


def test_fastcgi_on_a_tcp_address_of_the_command_line_is_refused(serve):
    server = serve(APP, "--workers", 1)
    assert not serves_fastcgi(server.address)
    server.wait_for_log("refused FastCGI.*listen.protocol = fastcgi")


def test_a_pool_file_opens_fastcgi_on_loopback_and_to_allowed_clients_alone(serve, folder):
    pool = "pm = static\npm.max_children = 1\nclear_env = no\n"
    (folder / "fpm.conf").write_text(
        f"[near]\nlisten = 127.0.0.1:0\n{pool}"
        f"[closed]\nlisten = 127.0.0.1:0\nlisten.allowed_clients = 192.0.2.1\n{pool}"
    )
    server = serve(APP, "--config", "fpm.conf", "-R", listen=None)

    assert serves_fastcgi(server.addresses("near")[0])
    with pytest.raises((CutResponse, ConnectionError)), connect(server.addresses("closed")[0]) as c:
        c.get()
    server.wait_for_log("127.0.0.1, which is not in listen.allowed_clients")


@pytest.mark.parametrize("line, warns", [("", True), ("listen.allowed_clients = ::1", False)])
def test_check_says_beforehand_that_fastcgi_will_be_refused(folder, line, warns):
    (folder / "app.py").write_text("def application(environ, start_response): ...")
    (folder / "fpm.conf").write_text(
        f"[www]\nlisten = 9000\npm = static\npm.max_children = 1\n{line}"
    )
    result = run_fpm("check", "app", "--config", folder / "fpm.conf", "--chdir", folder, "-R")
    assert result.returncode == 0, result.stderr
    assert ("listen.protocol = fastcgi" in result.stdout + result.stderr) is warns


@over(["httptools"], ["wsgi", "asgi"])
def test_a_proxy_header_names_the_client(pairing, behind_tcp_proxy):
    for header, expected in [
        (b"PROXY TCP4 192.0.2.1 192.0.2.2 1234 443\r\n", "192.0.2.1"),
        (b"PROXY TCP6 2001:DB8::1 2001:db8::2 1234 443\r\n", "2001:db8::1"),
        (b"PROXY TCP6 ::ffff:192.0.2.1 ::ffff:192.0.2.2 1234 443\r\n", "192.0.2.1"),
        (b"PROXY UNKNOWN\r\n", "127.0.0.1"),
        (v2("192.0.2.1", "192.0.2.2", b"\x04\x00\x02ab"), "192.0.2.1"),
        (v2("2001:db8::1", "2001:db8::2"), "2001:db8::1"),
        (v2("::ffff:192.0.2.1", "::ffff:192.0.2.2"), "192.0.2.1"),
        (V2 + b"\x20\0\0\0", "127.0.0.1"),
    ]:
        for pieces in ([header], [bytes([byte]) for byte in header]):
            with behind_tcp_proxy.connect() as client:
                for piece in pieces:
                    client.socket.sendall(piece)
                assert [answer(client.get())["client"] for _ in range(2)] == [expected] * 2


@over(["httptools"], ["wsgi", "asgi"])
def test_a_client_behind_a_tcp_proxy_cannot_claim_https(pairing, behind_tcp_proxy):
    with behind_tcp_proxy.connect() as client:
        client.socket.sendall(v2("192.0.2.7", "192.0.2.2"))
        assert who(answer(client.get(headers=FORWARDED))) == ("192.0.2.7", "http")


@over(CGI, ["wsgi"])
def test_a_proxy_header_may_precede_any_protocol(pairing, behind_tcp_proxy):
    with behind_tcp_proxy.connect() as client:
        request = client.encode(variables={"REMOTE_ADDR": None})
        client.socket.sendall(v2("192.0.2.1", "192.0.2.2") + request)
        assert answer(client.receive())["client"] == "192.0.2.1"


@over(["httptools"], ["wsgi"])
def test_a_missing_malformed_or_unexpected_proxy_header_is_refused(pairing, behind_tcp_proxy):
    good, request = b"PROXY TCP4 192.0.2.1 192.0.2.2 1 2\r\n", b"GET / HTTP/1.0\r\n\r\n"
    for header in (
        b"",
        good * 2,
        good.replace(b"TCP4", b"TCP6"),
        good.replace(b" 2\r", b" 65536\r"),
        b"PROXY " + b"x" * 200,
        V2 + b"\x31\x11\0\0",
        V2 + b"\x21\x11\0\x02ab",
    ):
        assert behind_tcp_proxy.send_raw(header + request).status == 400, header
    assert pairing.send_raw(good + request).status == 400
