"""The ASGI WebSocket spec and RFC 6455, under both HTTP parsers."""

import ast
import json
import os
import socket
from urllib.parse import quote

import pytest
from websockets.frames import Close, Opcode

from tests.apps.sockets import FLOOD_COUNT, FLOOD_MESSAGE
from tests.harness.clients import HttpClient
from tests.harness.server import Server
from tests.harness.waiting import PATIENCE, wait_until
from tests.websocket_client import (
    APP,
    HANDSHAKE,
    Notes,
    RawSocket,
    ask,
    closing_of,
    frame,
    websocket,
)

LIMIT = 1 << 20

both_ways = pytest.mark.parametrize("compression", [None, "deflate"])


@pytest.fixture(scope="module", params=["httptools", "h11"])
def server(request, tmp_path_factory):
    options = {"http__parser": request.param, "websocket__max_message": LIMIT}
    server = Server(tmp_path_factory.mktemp("ws"), APP, "-w", 1, **options)
    try:
        yield server.wait_until_ready()
    finally:
        server.allows_tracebacks = True
        server.finish()
    assert server.log.count("Traceback") == server.log.count("the app failed on")
    assert all("/fail" in line or "/split" in line for line in failures(server))


def failures(server):
    return [line for line in server.log.splitlines() if "the app failed on" in line]


def test_scope_and_acceptance_carry_what_the_spec_lists(server):
    sent = [("X-Twice", "1"), ("X-Twice", "2"), ("X-Forwarded-Proto", "https")]
    options = {"subprotocols": ["one", "two"], "additional_headers": sent}
    with websocket(server, "/show_scope/%C3%B6?a=%20", **options) as client:
        scope = ast.literal_eval(client.recv(PATIENCE))
        assert tuple(scope.pop("client")) == client.local_address
        assert tuple(scope.pop("server")) == client.remote_address
    assert client.subprotocol == "two"
    assert [*client.response.headers.raw_items()][-3:] == [
        ("x-one", "1"),
        ("set-cookie", "a=1"),
        ("set-cookie", "b=2"),
    ]
    assert [value for name, value in scope.pop("headers") if name == b"x-twice"] == [b"1", b"2"]
    assert scope == {
        "type": "websocket",
        "asgi": {"version": "3.0", "spec_version": "2.5"},
        "http_version": "1.1",
        "scheme": "wss",
        "root_path": "",
        "path": "/show_scope/ö",
        "raw_path": b"/show_scope/%C3%B6",
        "query_string": b"a=%20",
        "subprotocols": ["one", "two"],
        "state": {"made": "at startup"},
        "extensions": {"websocket.http.response": {}},
    }


@both_ways
def test_messages_of_every_size_and_kind_come_back(server, compression):
    with websocket(server, "/echo", compression=compression) as client:
        assert bool(client.protocol.extensions) == bool(compression)
        for size in (0, 1, 125, 126, 65535, 65536, LIMIT // 2):
            for message in (os.urandom(size), "x" * size, "ö" * size):
                assert ask(client, message) == message
        assert ask(client, ["frag", "", "ments"]) == "fragments"
        assert ask(client, [b"", b"\xff"]) == b"\xff"
        assert client.ping(b"there?").wait(PATIENCE)


@both_ways
@pytest.mark.parametrize("pieces", [1, 4])
def test_the_message_limit_counts_whole_messages_after_decompression(server, compression, pieces):
    notes = Notes(server)
    with websocket(server, f"/echo?{notes}", compression=compression) as client:
        whole = [bytes(LIMIT // pieces)] * pieces
        assert ask(client, whole if pieces > 1 else whole[0]) == bytes(LIMIT)
        assert len(ask(client, os.urandom(LIMIT))) == LIMIT
        with client.send_context():
            client.protocol.send_binary(whole[0] + b"!", fin=pieces == 1)
            for number in range(1, pieces):
                client.protocol.send_continuation(whole[number], fin=number == pieces - 1)
        assert closing_of(client)[0] == 1009
    assert notes.ending()[0] == 1009


def test_the_handshake_waits_for_the_app_and_early_frames_are_kept(server):
    notes = Notes(server)
    early = frame(Opcode.TEXT, b"early")
    with RawSocket(server, f"/accept_late?{notes}&until=accept", early, waits=False) as client:
        notes.wait_for(1)
        assert server.get().status == 200
        assert not has_input(client.socket)
        (server.folder / "accept").touch()
        client.read_acceptance()
        assert client.read_frame() == (Opcode.TEXT, b"early")


def has_input(sock):
    sock.setblocking(False)
    try:
        return bool(sock.recv(1, socket.MSG_PEEK))
    except BlockingIOError:
        return False
    finally:
        sock.settimeout(PATIENCE)


def test_a_client_that_leaves_during_the_handshake_is_a_disconnect(server):
    notes = Notes(server)
    with RawSocket(server, f"/never_answer?{notes}", waits=False):
        notes.wait_for(1)
    assert notes.ending() == (1006, "")


def test_closing_before_accepting_gives_403(server):
    notes = Notes(server)
    assert server.get(f"/refuse?{notes}", headers=HANDSHAKE).status == 403
    assert notes.ending() == (1006, "")


def test_a_denial_response_is_sent_as_given(server):
    response = server.get("/deny", headers=HANDSHAKE)
    assert (response.status, response.text) == (401, "who are you?")
    assert response.header("www-authenticate") == "Basic"


@pytest.mark.parametrize(
    ("change", "status"),
    [
        ({"Sec-WebSocket-Version": "8"}, 426),
        ({"Sec-WebSocket-Key": "short"}, 400),
        ({"Sec-WebSocket-Key": "\xf6"}, 400),
        ({"Sec-WebSocket-Key": ""}, 400),
        ({"Sec-WebSocket-Extensions": ";;="}, 400),
    ],
)
def test_a_bad_handshake_never_reaches_the_app(server, change, status):
    response = server.get("/fail_early", headers=HANDSHAKE | change)
    assert (response.status, response.header("sec-websocket-version")) == (status, "13")


def test_a_handshake_over_http_1_0_is_told_why(server):
    with server.connect() as client:
        request = HttpClient.encode("GET", "/echo", headers=HANDSHAKE)
        client.socket.sendall(request.replace(b"HTTP/1.1", b"HTTP/1.0"))
        assert "needs HTTP/1.1" in client.receive().text


def test_an_upgrade_that_connection_does_not_name_is_plain_http(server):
    assert server.get("/echo", headers=HANDSHAKE | {"Connection": "close"}).text == "plain HTTP"


@pytest.mark.parametrize(
    ("event", "expected"),
    [
        ({}, (1000, "")),
        ({"code": 4001, "reason": None}, (4001, "")),
        ({"code": 1008, "reason": "ö" * 100}, (1008, "ö" * 61)),
    ],
)
def test_the_apps_close_reaches_both_sides(server, event, expected):
    notes = Notes(server)
    with websocket(server, f"/close?{notes}&with={quote(json.dumps(event))}") as client:
        assert closing_of(client) == expected
    assert notes.ending() == expected


@pytest.mark.parametrize(
    ("last", "expected"),
    [
        (frame(Opcode.CLOSE, Close(4002, "done").serialize()), (4002, "done")),
        (frame(Opcode.CLOSE), (1005, "")),
        (frame(Opcode.TEXT, b"cut short")[:-1], (1006, "")),
        (b"", (1006, "")),
    ],
    ids=["code", "no code", "half a frame", "no frame"],
)
def test_the_app_learns_how_the_client_left(server, last, expected):
    notes = Notes(server)
    with RawSocket(server, f"/echo?{notes}") as client:
        client.socket.sendall(last)
    assert notes.ending() == expected


@pytest.mark.parametrize(
    ("data", "code"),
    [
        (frame(Opcode.TEXT, b"\xff"), 1007),
        (b"\x81\x02hi", 1002),
        (frame(Opcode.CONT, b"of nothing"), 1002),
        (frame(Opcode.TEXT, b"a", fin=False) + frame(Opcode.TEXT, b"b"), 1002),
        (b"\x82\xff" + (1 << 40).to_bytes(8) + bytes(4), 1009),
    ],
    ids=["not UTF-8", "unmasked", "stray fragment", "interleaved", "a terabyte"],
)
def test_a_bad_frame_closes_the_socket_with_its_code(server, data, code):
    notes = Notes(server)
    with RawSocket(server, f"/echo?{notes}") as client:
        client.socket.sendall(data + frame(Opcode.TEXT, b"never seen"))
        assert client.read_close_code() == code
    assert notes.ending()[0] == code


def test_the_socket_closes_when_the_app_ends(server):
    with websocket(server, "/leave") as client:
        assert closing_of(client) == (1000, "")
    with websocket(server, "/fail") as client:
        assert closing_of(client) == (1011, "")
    for path in ("/fail_early", "/split_header"):
        response = server.get(path, headers=HANDSHAKE)
        assert (response.status, response.header("x-two")) == (500, None)
    wait_until(lambda: len(failures(server)) == 3, "each failure in the log")


def test_cancelled_and_concurrent_receives_lose_no_message(server):
    with websocket(server, "/impatient") as client:
        for number in range(100):
            assert ask(client, str(number)) == str(number)


def test_a_client_that_does_not_read_holds_the_app_back(server):
    notes = Notes(server)
    with RawSocket(server, f"/flood?{notes}") as client:
        notes.wait_for(1)
        for _ in range(FLOOD_COUNT // 8):  # each is a turn of the loop, in which the app could send
            assert server.get().status == 200
        assert len(notes.read()) < FLOOD_COUNT / 2
        for _ in range(FLOOD_COUNT):
            assert client.read_frame() == (Opcode.BINARY, bytes(FLOOD_MESSAGE))


def test_an_app_that_does_not_read_holds_the_client_back(server):
    notes = Notes(server)
    with RawSocket(server, f"/count_late?{notes}&until=count") as client:
        count, rest = client.send_until_blocked(frame(Opcode.BINARY, bytes(1 << 16)), most=1024)
        assert count < 1024
        (server.folder / "count").touch()
        client.socket.sendall(rest + frame(Opcode.CLOSE, Close(1000, "").serialize()))
        client.socket.shutdown(socket.SHUT_WR)
        assert notes.wait_for(1) == [[count + 1, 1000]]


def test_a_client_that_does_not_read_its_pongs_is_held_back(server):
    batch = 512
    pings = frame(Opcode.PING, bytes(125)) * batch + frame(Opcode.BINARY)
    with RawSocket(server, "/echo") as client:
        for option in (socket.SO_SNDBUF, socket.SO_RCVBUF):
            client.socket.setsockopt(socket.SOL_SOCKET, option, 1 << 17)
        count, _ = client.send_until_blocked(pings, most=1024)
        assert 0 < count < 1024
        for _ in range(count * (batch + 1)):
            assert client.read_frame()[0] in (Opcode.PONG, Opcode.BINARY)
